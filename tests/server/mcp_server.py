"""An MCP server with one tool, whose schema has a `$ref` and an `anyOf`."""

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("notes")


class Wall(BaseModel):
    room: str
    floor: int | None = None


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def colour_of(wall: Wall) -> str:
    """The colour that was chosen for a wall."""
    return f"The {wall.room} on floor {wall.floor} is to be ultramarine."


if __name__ == "__main__":
    server.run()
