"""A server on loopback that serves a folder as a website and as S3, and delays each response.

It runs in a process of its own and has the kernel send the files, so that it takes little of the cores.
"""

import asyncio
import hashlib
import multiprocessing
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

from aiohttp import web

BUCKET = "data"
PAGE = 1000
DATE = "Sun, 09 Sep 2001 01:46:40 GMT"  # of every file


class File(NamedTuple):
    path: Path
    size: int
    tag: str


@contextmanager
def serving(folder, delay):
    """The server's URL. The folder is its one bucket."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(folder, delay, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield f"http://127.0.0.1:{ours.recv()}"
    finally:
        process.terminate()
        process.join()


def _serve(folder, delay, pipe):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    files = {
        key: File(paths[key], paths[key].stat().st_size, hashlib.sha1(key.encode()).hexdigest())
        for key in sorted(paths)
    }

    async def respond(request):
        await asyncio.sleep(delay)
        if "list-type" in request.query:
            return _listing(files, request.query)
        found = files.get(request.path.removeprefix(f"/{BUCKET}/"))
        return await _sent(found, request) if found else web.Response(status=404)

    async def run():
        server = await asyncio.get_running_loop().create_server(
            web.Server(respond, access_log=None), "127.0.0.1", 0, backlog=1024
        )
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(run())


async def _sent(file, request):
    headers = {"ETag": f'"{file.tag}"', "Last-Modified": DATE, "Accept-Ranges": "bytes"}
    start, stop, _ = request.http_range.indices(file.size)
    if "Range" in request.headers:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
    response = web.StreamResponse(status=206 if "Range" in request.headers else 200, headers=headers)
    response.content_length = stop - start
    with suppress(ConnectionError), open(file.path, "rb") as opened:  # a client may hang up
        await response.prepare(request)
        if request.method == "GET" and stop > start:
            await asyncio.get_running_loop().sendfile(request.transport, opened, start, stop - start)
    return response


def _listing(files, query):
    prefix, after = query.get("prefix", ""), query.get("continuation-token", query.get("start-after", ""))
    entries = {}
    for key, (_, size, tag) in files.items():
        if key.startswith(prefix) and key > after:
            name, mark, _ = key.removeprefix(prefix).partition(query.get("delimiter") or "\0")
            entries[prefix + name + mark] = (
                f"<CommonPrefixes><Prefix>{escape(prefix + name + mark)}</Prefix></CommonPrefixes>"
                if mark
                else f'<Contents><Key>{escape(key)}</Key><Size>{size}</Size><ETag>"{tag}"</ETag>'
                "<LastModified>2001-09-09T01:46:40.000Z</LastModified></Contents>"
            )
    page = list(entries)[: int(query.get("max-keys", PAGE))]
    more = (
        f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        if len(page) < len(entries)
        else ""
    )
    body = f"<IsTruncated>{str(bool(more)).lower()}</IsTruncated>{more}<KeyCount>{len(page)}</KeyCount>"
    body += "".join(entries[key] for key in page)
    return web.Response(text=f"<ListBucketResult>{body}</ListBucketResult>", content_type="application/xml")
