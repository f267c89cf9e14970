"""torchrun for one node, listening on loopback only. It takes torchrun's own arguments.

torchrun's store listens on every interface, whatever address it is given. But a process keeps one
shared server for each port, so if that is first opened on a loopback socket, torchrun uses it.

This file is run by the user's own Python, which need not have autotune.
"""

import os
import socket
import sys


def main() -> None:
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]  # our modules must not shadow the user's
    from torch.distributed import TCPStore, run

    arguments = run.parse_args(sys.argv[1:])
    servers = []  # each stops when its last reference goes
    if arguments.nnodes in ("1", "1:1"):
        listener = socket.create_server(("127.0.0.1", 0))
        address, port = listener.getsockname()
        options = {"multi_tenant": True, "master_listen_fd": listener.detach()}
        servers.append(TCPStore(address, port, is_master=True, wait_for_workers=False, **options))
        arguments.standalone, arguments.rdzv_backend, arguments.rdzv_endpoint = False, "static", ""
        arguments.master_addr, arguments.master_port = address, port
    run.run(arguments)


if __name__ == "__main__":
    main()
