"""A loopback HTTP server for a directory, with injected faults."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class ReplayServer(ThreadingHTTPServer):
    """Records each request. `fault(request_number, path)` returns an HTTP status, "truncated", "html" or None."""

    def __init__(self, directory, fault=lambda number, path: None, retry_after=0):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=directory))
        self.fault = fault
        self.retry_after = retry_after
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths = []
        self.clients = set()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        file = Path(self.translate_path(self.path))
        with server.lock:
            server.paths.append(self.path)
            server.clients.add(self.client_address)
            number = len(server.paths)
        fault = server.fault(number, self.path) if file.is_file() else 404
        status = fault if isinstance(fault, int) else 200
        body = b"<html>Sign in to this network</html>" if status != 200 or fault == "html" else file.read_bytes()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status != 200:
            self.send_header("Retry-After", str(server.retry_after))
        self.end_headers()
        if fault == "truncated":
            body = body[: len(body) // 2]
            self.close_connection = True
        self.wfile.write(body)

    def log_message(self, *_):
        pass
