"""A TCP proxy on loopback that deals connections out in turn: proxy.py PORT HOST..."""

import asyncio
import contextlib
import itertools
import sys

port, turns = int(sys.argv[1]), itertools.cycle(sys.argv[2:])


async def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()
    sink.close()


async def serve(from_client, to_client):
    from_node, to_node = await asyncio.open_connection(next(turns), port)
    await asyncio.gather(copy(from_client, to_node), copy(from_node, to_client))


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", port, backlog=1024)
    await server.serve_forever()


asyncio.run(main())
