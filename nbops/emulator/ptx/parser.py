"""Parses PTX text into functions, variables and statements. The linker resolves names."""

import math
import re
from dataclasses import dataclass, field

from nbops.emulator.faults import Source, Unsupported
from nbops.emulator.ptx.types import TYPES, integer_literal

Position = tuple[int, int, int]  # a .loc: file number, line, column

_LONGEST_TEXT = 8 << 20  # some 150,000 instructions
_LARGEST_VARIABLE = 256 << 20
_LARGEST_LOCAL = 512 << 10  # all that a GPU gives a thread


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    count: int  # 0 for an array of unstated size
    align: int
    initializer: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.count * TYPES[self.type].itemsize


@dataclass
class Statement:
    """An instruction, a declaration (".reg"), a label (":") or a scope's brace."""

    opcode: str
    operands: list[str]
    line: int
    text: str = ""
    guard: str | None = None
    source: Source | None = None


@dataclass
class PtxFunction:
    name: str
    is_entry: bool
    params: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    body: list[Statement] | None


@dataclass
class PtxModule:
    target: str = ""
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, PtxFunction] = field(default_factory=dict)


_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?(?:// end inline asm|\Z)", re.S)
_LOCATION = re.compile(r"\.loc\s.*")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"(?:\s+"([^"]*)")?')
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(\\))")
_TOP_LEVEL = re.compile(
    r"""\s*(?:
      \.(?P<directive>version|target|address_size|file)\b(?P<value>[^\n]*)
    | \.section\b[^{]*\{[^}]*\}
    | \.pragma\b[^;]*;
    | (?:\.(?:visible|extern|weak|common)\s+)*
      (?: \.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)
          \s*(?:\((?P<params>[^)]*)\))?(?P<tuning>[^{;]*)(?P<opening>[{;])
        | (?P<variable>\.(?:global|const|shared)\b[^;]*);
      )
    )""",
    re.X,
)
_IN_BODY = re.compile(
    r"""[\s;]*(?P<all>
      (?P<brace>[{}])
    | \.loc\s(?P<loc>[^\n]*)
    | (?P<label>[\w$]+)\s*:(?!:)
    | (?:@(?P<guard>!?[%\w$]+)\s+)?(?P<opcode>\.\w+|[a-z][\w.:]*)(?P<operands>[^;]*);
    )""",
    re.X,
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_VARIABLE = re.compile(
    r"(?P<attributes>(?:\.[\w:]+\s*(?:\d+\s+)?)+)(?P<name>[%\w$]+)\s*(?P<shape>(?:\[\d*\])*)"
    r"\s*(?:=(?P<initializer>.*))?",
    re.S,
)
# Lines that stand for their callers': the compilers' own, and the toolkit's headers.
_LIBRARY_FILE = re.compile(
    r"""[/\\](?:numba|numba_cuda|triton)[/\\](?:cuda|core|cpython|np|lang)(?![/\\](?:tests|kernels))
    | [/\\](?:nvidia[/\\]\w+|cuda[\w.-]*|targets[/\\][\w-]+)[/\\](?:bin/\.\./)?include[/\\]
    | <unnamed-cu>""",
    re.X,
)


def parse(ptx: str) -> PtxModule:
    if len(ptx) > _LONGEST_TEXT:
        raise Unsupported(f"the PTX has {len(ptx):,} characters; the limit is {_LONGEST_TEXT:,}")
    # LLVM gives the later lines of one piece of inline assembly to later lines of the source.
    ptx = _INLINE_ASSEMBLY.sub(lambda match: _LOCATION.sub("", match[0]), ptx)
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx).rstrip("\0")
    files: dict[int, str] = {}
    module = PtxModule()
    position = 0
    while match := _TOP_LEVEL.match(text, position):
        position = match.end()
        if match["directive"] == "version":  # modules may be concatenated, each with its own files
            end = text.find(".version", position)
            own_text = text[position:end] if end >= 0 else text[position:]
            files = {int(n): _path(parts) for n, *parts in _FILE.findall(own_text)}
        elif match["directive"] == "target":
            module.target = module.target or match["value"].split(",")[0].strip()
        elif match["directive"] == "address_size" and match["value"].strip() != "64":
            raise Unsupported("only PTX with 64-bit addresses is modelled")
        elif match["variable"]:
            variable = parse_variable(match["variable"])
            if ".extern" not in match[0] or variable.name not in module.variables:
                module.variables[variable.name] = variable
        elif match["kind"]:
            function = _parse_header(match)
            if match["opening"] == "{":
                function.body, position = _parse_body(text, position, files)
            if function.body is not None or function.name not in module.functions:
                module.functions[function.name] = function
    if text[position:].strip():
        raise _unreadable(text, position)
    return module


def _path(parts: list[str]) -> str:
    """A .file has C's escapes, with octal ones for the bytes of UTF-8."""
    escaped = "/".join(filter(None, parts)).encode()
    plain = _ESCAPE.sub(lambda found: found[2] or bytes([int(found[1], 8)]), escaped)
    return plain.decode(errors="replace")


def parse_variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    words = re.findall(r"[\w:]+", match["attributes"]) if match else []
    type_name = next((word for word in words if word in TYPES), None)
    if match is None or type_name is None:
        raise Unsupported(f"the declaration '{text.strip()}' is not modelled")
    initializer = tuple(re.findall(r"[^\s,{}]+", match["initializer"] or ""))
    extents = [int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match["shape"])]
    width = 4 if "v4" in words else 2 if "v2" in words else 1
    align = width * TYPES[type_name].itemsize
    if "align" in words and "ptr" not in words:
        align = int(words[words.index("align") + 1])
    count = width * math.prod(extents) or len(initializer)
    variable = Variable(match["name"], words[0], type_name, count, align, initializer)
    most = _LARGEST_LOCAL if variable.space in ("local", "param") else _LARGEST_VARIABLE
    if variable.size > most:
        raise Unsupported(f"{variable.name} has {variable.size:,} bytes; the limit is {most:,}")
    return variable


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def _parse_header(match: re.Match[str]) -> PtxFunction:
    def variables(text: str | None) -> list[Variable]:
        return [parse_variable(item) for item in (text or "").split(",") if item.strip()]

    directives = {
        name: tuple(integer_literal(number) for number in re.findall(r"\d+", numbers))
        for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match["tuning"])
    }
    params, results = variables(match["params"]), variables(match["results"])
    return PtxFunction(match["name"], match["kind"] == "entry", params, results, directives, None)


def _parse_body(text: str, position: int, files: dict[int, str]) -> tuple[list[Statement], int]:
    body: list[Statement] = []
    sources: dict[Position, Source | None] = {}
    source = None
    line, counted, depth = 1, 0, 1
    while match := _IN_BODY.match(text, position):
        position, start = match.end(), match.start("all")
        line += text.count("\n", counted, start)
        counted = start
        if opcode := match["opcode"]:
            operands = split_operands(match["operands"])
            written = " ".join(match["all"][:-1].split())
            body.append(Statement(opcode, operands, line, written, match["guard"], source))
        elif match["loc"]:
            source = _locate(match["loc"], files, sources)
        elif match["label"]:
            body.append(Statement(":", [match["label"]], line))
        else:
            depth += 1 if match["brace"] == "{" else -1
            if depth == 0:
                return body, position
            body.append(Statement(match["brace"], [], line))
    raise _unreadable(text, position)


def _locate(loc: str, files: dict[int, str], known: dict[Position, Source | None]) -> Source | None:
    """The innermost line of a .loc, through its inlining, that is not the compiler's own."""
    here, *callers = (
        (int(file), int(line), int(column))
        for file, line, column in re.findall(r"(?<![\w$])(\d+)\s+(\d+)\s+(\d+)", loc)
    )
    path = files.get(here[0], "")
    if path and here[1] and not _LIBRARY_FILE.search(path):
        known[here] = (path, here[1])
    else:
        known[here] = known.get(callers[0]) if callers else None
    return known[here]


def _unreadable(text: str, position: int) -> Unsupported:
    rest = text[position:].lstrip()
    line = text.count("\n", 0, len(text) - len(rest)) + 1
    found = repr(rest.splitlines()[0][:80]) if rest else "the text ends inside a function"
    return Unsupported(f"cannot read PTX line {line}: {found}")
