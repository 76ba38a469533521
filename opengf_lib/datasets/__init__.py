"""The corpora: catalog and downloads, the OpenGF recipe, benchmark readers, the simulator."""
