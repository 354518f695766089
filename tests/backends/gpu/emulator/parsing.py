"""From PTX text to a list of statements."""

import dataclasses
import re

_COMMENT = re.compile(r"//[^\n]*|^[ \t]*\.(?:loc|file)\s[^\n]*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+(?P<name>\S+?)\s*\((?P<parameters>.*?)\)[^{]*\{", re.DOTALL)
_TOKEN = re.compile(r"\s*(?:(?P<open>\{)|(?P<close>\})|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+) )?(?P<name>[\w.:]+) ?(?P<operands>.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_TYPE = re.compile(r"([bsu](8|16|32|64)|f(16|32|64)|bf16|e4m3|e5m2)(x2)?|pred")


@dataclasses.dataclass
class Statement:
    """As in `@guard opcode.modifiers.types operands;`."""

    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]
    target: int | None = None  # of a branch, as an index into the statements

    def take(self, *choices):
        """The first of these modifiers that it has, if any. Whatever no decoder takes is an error."""
        found = [each for each in self.modifiers if each in choices]
        self.modifiers = [each for each in self.modifiers if each not in choices]
        return found[0] if found else None


@dataclasses.dataclass
class Entry:
    name: str
    parameters: list[str]
    shared_symbols: list[str]
    register_stems: set[str]  # their names, less any number at the end
    statements: list[Statement]


def parse(ptx):
    ptx = _COMMENT.sub("", ptx)
    head = _ENTRY.search(ptx)
    parameters = re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", head["parameters"])
    shared_symbols = re.findall(r"\.shared \.align \d+ \.b8 ([\w$]+)", ptx)
    declared = re.findall(r"[%\w$]+", " ".join(re.findall(r"\.reg\s*\.\w+([^;]+)", ptx)))
    return Entry(head["name"], parameters, shared_symbols, set(map(stem, declared)), _body(ptx, head.end()))


def stem(register):
    return register.rstrip("0123456789")


def elements(operand):
    """The parts of `{a, b}`, `[a, {b, c}]` or `a|b`. Any other operand is its own only part."""
    inner = operand[1:-1] if operand[0] in "{[" else operand.replace("|", ",")
    return _split(inner)


def _split(operands):
    return [each.strip() for each in _OPERAND.findall(operands)]


def _body(ptx, start):
    """Inline assembly repeats its labels, so each pair of braces has its own."""
    statements, scopes, branches = [], [{}], []
    for token in _TOKEN.finditer(ptx, start):
        if token["open"]:
            scopes.append({})
        elif token["close"]:
            scopes.pop()
            if not scopes:
                break
        elif token["label"]:
            scopes[-1][token["label"]] = len(statements)
        elif (text := " ".join(token["statement"].split())) and not text.startswith("."):
            statements.append(_statement(text))
            if statements[-1].opcode == "bra":
                branches.append((statements[-1], scopes[::-1]))
    for branch, visible in branches:
        (label,) = branch.operands
        branch.target = next(labels[label] for labels in visible if label in labels)
    return statements


def _statement(text):
    guard, name, operands = _STATEMENT.fullmatch(text).groups()
    opcode, *suffixes = name.split(".")
    types = [each for each in suffixes if _TYPE.fullmatch(each)]
    return Statement(text, guard, opcode, [each for each in suffixes if each not in types], types, _split(operands))
