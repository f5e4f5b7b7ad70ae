"""An MCP server made with the official SDK. It speaks stdio or, given a listening socket's descriptor, HTTP."""

import asyncio
import io
import os
import socket
import sys
from typing import Literal

import PIL.Image
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("test", log_level="ERROR")


class Weather(BaseModel):
    city: str
    degrees: float


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="weather.get-now")
def weather(city: str, unit: Literal["C", "F"] = "C") -> Weather:
    if city == "Atlantis":
        raise ToolError("No such city.")
    return Weather(city=city, degrees=20 if unit == "C" else 68)


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def secret(ctx: Context) -> str:
    request = ctx.request_context.request
    return request.headers.get("x-token", "") if request else os.environ.get("TOKEN", "")


@server.tool()
async def hang() -> None:
    await asyncio.sleep(600)


@server.tool()
def photo() -> list:
    PIL.Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "png")
    return ["The gate:", Image(data=png.getvalue(), format="png"), Image(data=b"damaged", format="png")]


@server.tool()
def die() -> None:
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error"))
        web.run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
