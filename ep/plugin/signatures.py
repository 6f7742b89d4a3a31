"""C signatures as letters: the result, a space, and the arguments. The shim's build reads this file too."""

_C_TYPES = {
    "!": "uintptr_t",
    "h": "uintptr_t",
    "p": "void *",
    "s": "const char *",
    "n": "size_t",
    "i": "int",
    "l": "int64_t",
    "b": "_Bool",
    "v": "void",
}
"""`!` is a status that raises, and `h` a handle."""
CALLBACKS = (
    *("! h", "! hh", "! hhb", "! hhh", "! hhhp", "! hhnpnp", "! hhpnhhp", "! hl", "! hlh", "! hp", "! hpphn"),
    *("! hppn", "! hppnpp", "b h", "b hhh", "h h", "h hn", "i h", "s h", "v h", "v hh", "v hhn"),
)
"""The shim has functions that call into Python for these, since a process may be forbidden to make any as it runs."""
CALLBACKS_OF_EACH = 8


def declaration(signature: str, name: str) -> str:
    result, arguments = signature.split(" ")
    return f"{_C_TYPES[result]} {name}({', '.join(_C_TYPES[letter] for letter in arguments) or 'void'})"


def callback_name(signature: str, number: int) -> str:
    return f"callback_{signature.replace('!', 'status').replace(' ', '_')}_{number}"
