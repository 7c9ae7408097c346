"""How a model writes reasoning and tool calls: learnt from its template, then read and written."""
