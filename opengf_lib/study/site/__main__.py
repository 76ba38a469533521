"""`make site`: build the site of the published notebooks."""

import sys
from pathlib import Path

from opengf_lib.errors import InputError
from opengf_lib.study.site import build_site

if __name__ == "__main__":
    output_directory = Path("runs", "site")
    try:
        sys.stderr.write(build_site(output_directory))
    except InputError as error:
        sys.exit(f"Error: {error}")
    print(f"Open {output_directory / 'html' / 'index.html'}")
