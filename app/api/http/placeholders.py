"""Tells a secret from the text that was meant to be replaced by one, which anyone could guess."""

import re

_PLACEHOLDERS = (
    r".*(\$\{.*\}|\$\(.*\)|\{\{.*\}\}|\{%.*%\}|<[\w .:/#-]+>|\.\.\.|…).*",  # templates, and elisions
    r"([a-z]+[-_])*(\$(env:)?[a-z_]\w*|\$\$\w+|%\w+%|[#%]?\{[\w.-]+\}#?|\[[\w -]+\]|@\w+@|__\w+__)",
    r"(os\.environ|os\.getenv|process\.env|env|file|vault|secrets?|op|ref\+\w+|enc)[/.:(\[].*",
    r"(?-i:[A-Z][A-Z_]*_(KEY|TOKEN|SECRET))",  # a variable's name alone
    r"(sk-)?(x{3,}|\*+|(change|replace)[ _-]?(me|this|it|with.*)|placeholder|redacted|todo|tbd)",
    r"(sk-)?((put|paste|insert|enter)[ _-])?your[ _-]?[a-z _-]*(key|token|secret)([ _-]?(goes[ _-])?here)?",
    r"none|null|nil|undefined|true|false",  # what a template makes of a missing value
)

is_placeholder = re.compile("|".join(_PLACEHOLDERS), re.IGNORECASE | re.DOTALL).fullmatch

PLACEHOLDER_ADVICE = "this is a placeholder, and none is expanded; write the secret itself"
