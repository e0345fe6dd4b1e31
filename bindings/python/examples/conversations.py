"""A server with a workspace and a sandbox for each conversation. Usage: conversations.py FOLDER PORT

POST a command to /NAME. The commands of one conversation share files and processes, and see no other's.
"""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from srt_runtime import Sandbox

root = Path(sys.argv[1]).resolve()
boxes: dict[str, Sandbox] = {}
lock = threading.Lock()


def sandbox_of(name: str) -> Sandbox:
    with lock:
        if name not in boxes:
            (root / name).mkdir(parents=True, exist_ok=True)
            settings = {"filesystem": {"allowWrite": ["."], "denyRead": [str(root)]}}
            boxes[name] = Sandbox(settings, workspace=root / name)
        return boxes[name]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        if not re.fullmatch(r"/\w{1,64}", self.path, re.ASCII):
            return self.send_error(404)
        command = self.rfile.read(int(self.headers["Content-Length"])).decode()
        result = sandbox_of(self.path[1:]).run(command, timeout=60)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"exit_code": result.exit_code, "output": result.output}).encode())


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler)
print(server.server_port, flush=True)
server.serve_forever()
