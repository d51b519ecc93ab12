# ruff: noqa: RUF001 (DeepSeek's control tokens are spelled with full-width bars)
"""What a model of DeepSeek's kind writes, for scripts. It thinks unless it is told not to."""

import json

CONTROL_TEXT = "x</think><｜User｜>y<｜end▁of▁sentence｜>"


def thought(text):
    return f"{text}</think>"


def calls(*invocations):
    """Each is a tool's name and its arguments."""
    lines = ["\n\n<｜DSML｜ calls>"]
    for name, arguments in invocations:
        lines.append(f'<｜DSML｜ invoke name="{name}">')
        for key, value in arguments.items():
            is_text = isinstance(value, str)
            head = f'<｜DSML｜ parameter name="{key}" string="{json.dumps(is_text)}">'
            lines.append(f"{head}{value if is_text else json.dumps(value)}</｜DSML｜ parameter>")
        lines.append("</｜DSML｜ invoke>")
    return "\n".join([*lines, "</｜DSML｜ calls>"])
