"""Splits a chat answer into content and tool calls."""

from stopline.deployments.postprocess.tools.parser import ToolParser, make_tool_parser

__all__ = ["ToolParser", "make_tool_parser"]
