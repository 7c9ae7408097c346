"""What the models of each family write, spelled out here so that no test trusts what was learnt."""

from typing import NamedTuple

PARAMETERS = {
    "type": "object",
    "properties": {"days": {"type": "integer"}, "zip": {"type": "string"}},
    "required": ["days", "zip"],
    "additionalProperties": False,
}
ARGUMENTS = {"days": 2, "zip": "150"}
_JSON = '{"days": 2, "zip": "150"}'
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n"
    "<parameter=zip>\n150\n</parameter>\n</function>\n</tool_call>"
)


class Family(NamedTuple):
    template: str
    call: str  # of `weather` with `ARGUMENTS`, up to the token that ends the turn
    thought: str = ""  # with {} for the reasoning, when that is turned on
    reply: str = "{}"


FAMILIES = {
    "Qwen3": Family(
        "qwen3",
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call><|im_end|>',
        "<think>\n{}\n</think>\n\n",
    ),
    "Qwen3-Coder": Family("qwen3_coder", _XML),
    "Qwen3.5": Family("qwen3_5_think", _XML, "{}\n</think>\n\n"),
    "GLM-4.6": Family(
        "glm4moe",
        "<tool_call>weather\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n"
        "<arg_key>zip</arg_key>\n<arg_value>150</arg_value>\n</tool_call><|observation|>",
        "\n<think>{}</think>\n",
        "{}<|user|>",
    ),
    "gpt-oss": Family(
        "gptoss",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}<|call|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}<|return|>",
    ),
    "Llama 3.3": Family("llama3_1", f'{{"name": "weather", "parameters": {_JSON}}}<|eot_id|>'),
    "Mistral Nemo": Family("listed", f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}}}]'),
    "Ministral 3": Family("parts", f"[TOOL_CALLS]weather[ARGS]{_JSON}", "[THINK]{}[/THINK]"),
    "DeepSeek V3.1": Family(
        "deepseekv3_v5",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "{}</think>",
    ),
    "DeepSeek V4": Family(
        "typed",
        '\n\n<｜DSML｜calls>\n<｜DSML｜invoke name="weather">\n'
        '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="zip" string="true">150</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜calls>",
        "{}</think>",
    ),
    "Kimi K2": Family(
        "labelled", f"<|calls|><|call|>functions.weather:0<|arguments|>{_JSON}<|called|><|done|><|end|>"
    ),
    "Gemma 4": Family(
        "gemma4",
        '<|tool_call>call:weather{days:2,zip:<|"|>150<|"|>}<tool_call|><|tool_response>',
        "<|channel>thought\n{}\n<channel|>",
        "{}<turn|>",
    ),
    "SmolLM2": Family("smollm2", f'<tool_call>[{{"name": "weather", "arguments": {_JSON}}}]</tool_call>'),
}
