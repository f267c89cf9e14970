"""Keep tokens and passwords out of what is stored or printed of the user's commands."""

import re

_VALUE = r"""("[^"]*"|'[^']*'|[^\s"']+)"""
_NAMED = re.compile(
    r"([\w.-]*(?:token|api[-_]?key|access[-_]?key|secret(?:[-_]?key)?|passw(?:or)?d|credentials?)"
    rf"""\b(?![-.])["']?)(=|:[ \t]*|[ \t]+(?!-)){_VALUE}""",
    re.I,
)
_OF_A_TOKENIZER = re.compile(r"(EOS|BOS|EOT|PAD|UNK|SEP|CLS|MASK|SPECIAL|START|END|PER)_TOKEN$")
_NO_SECRET = re.compile(r"\"?\$|(?i:true|false|null|none)\b")
_BY_ITS_LOOK = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,})|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)"
)


def without_secrets(text: str) -> str:
    """Puts a variable in place of each, as in `--api-key $API_KEY`, so that the line still runs."""

    def variable(match: re.Match[str]) -> str:
        name = re.sub(r"\W+", "_", match[1]).strip("_").upper()
        quote = '"' * match[3].startswith('"')
        is_plain = _OF_A_TOKENIZER.search(name) or _NO_SECRET.match(match[3])
        return match[0] if is_plain else f"{match[1]}{match[2]}{quote}${name}{quote}"

    return _BY_ITS_LOOK.sub("${SECRET}", _NAMED.sub(variable, text))
