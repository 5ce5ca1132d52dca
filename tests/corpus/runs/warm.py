"""Starting the scripts from a process that has already imported torch, which is most of what a small run costs.

The server forks each script, with the recorder on. The client stands in for ``python -m tests.corpus.runs``.
"""

import json
import os
import socket
import sys


def ask(address, *words):
    """Have the server run a script with this process's environment and output, and exit as it does."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\n"], [sys.stdout.fileno()])
        server.sendall(f"{json.dumps([words, dict(os.environ)])}\n".encode())
        sys.exit(int(server.recv(8)))


def serve(address):
    import multiprocessing
    import runpy
    import signal
    import socketserver
    import threading

    import torch._dynamo
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.pipelining

    from conformance.training.recorder import hooks

    def run(words, environment, output):
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        os.environ.update(environment)
        sys.argv[1:] = words
        torch.seed()
        hooks.start()
        runpy.run_module("tests.corpus.runs", run_name="__main__")

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            os.setsid()
            (output,) = socket.recv_fds(self.request, 1, 1)[1]
            script = multiprocessing.get_context("fork").Process(
                target=run, args=(*json.loads(self.rfile.readline()), output)
            )
            script.start()
            threading.Thread(target=lambda: (script.join(), self.wfile.write(b"%d" % script.exitcode))).start()
            self.rfile.read()  # until the client has exited, or has been ended
            os.killpg(0, signal.SIGKILL)

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        pass

    with Server(address, Handler) as server:
        print("ready")
        server.serve_forever()


if __name__ == "__main__":
    {"ask": ask, "serve": serve}[sys.argv[1]](*sys.argv[2:])
