from catalog.models.agents import Agent, CommitMode, OrgGrant, UserGrant
from catalog.models.servers import Credential, Permission, Server
from catalog.models.sessions import ForwardedCall, UpstreamSession
from catalog.models.tools import RetryMode, SideEffects, Tool, ToolChange

__all__ = [
    "Agent",
    "CommitMode",
    "Credential",
    "ForwardedCall",
    "OrgGrant",
    "Permission",
    "RetryMode",
    "Server",
    "SideEffects",
    "Tool",
    "ToolChange",
    "UpstreamSession",
    "UserGrant",
]
