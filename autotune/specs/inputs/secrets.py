"""Keep tokens and passwords out of all that is stored or printed.

A secret is known by its name (`--api-key X`, `HF_TOKEN=X`, `password: X`), by its place in a URL or
a header, or by its look (`hf_...`). A variable takes its place, as in `--api-key $API_KEY`, so that
the line runs again once that variable is set.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from autotune.errors import InvalidInput

_ENDING = r"token|key|secret|passw(?:or)?d|passphrase|pass|pwd|credentials?"
_NAME = rf"[\w.-]{{0,80}}?(?i:{_ENDING})"
_VALUE = r""""[^"\n]*"|'[^'\n]*'|\$\{[^}\s]*\}|(?:\\.|[^\s"'\\])+"""
_BETWEEN_WORDS = r"(?:[ \t]|\\\r?\n)+"
_NAMED = re.compile(
    rf"""(?<![\w.$-])(?P<name>--?{_NAME}(?={_BETWEEN_WORDS}|["'],)|{_NAME}(?=["']?[ \t]*[=:]))
    (?P<separator>["']?(?:[ \t]+=[ \t]*|=|:[ \t]*)|["'],[ ]*|{_BETWEEN_WORDS}(?![-=]))
    (?P<value>{_VALUE})""",
    re.VERBOSE,
)
_FURTHER_VALUE = re.compile(rf"({_BETWEEN_WORDS})({_VALUE})")
_WITH_DEFAULT = re.compile(r"\$\{(\w+):?[-=]([^}\n]{1,4096})\}")
_ASSIGNMENT = re.compile(rf"({_NAME})=(.+)", re.DOTALL)
# By the variable that stands for each. The secret is the pattern's last group.
_BY_PLACE_OR_LOOK = {
    "URL_CREDENTIALS": re.compile(
        r"""(https?://|://(?=[^\s/@:]*:))(?!USER:PASSWORD@)([^\s/"'$][^\s/"']{0,999})(?=@)"""
    ),
    "AUTH_TOKEN": re.compile(r"(\bBearer +|(?i:\bAuthorization: *(?:basic|token) +))([\w.~+/=-]+)"),
    "CURL_CREDENTIALS": re.compile(
        r"""(\bcurl\b.{0,999}? (?:-u|--user) +["']?)([^\s"':$]*:[^\s"']+)"""
    ),
    "URL_SECRET": re.compile(r"(?i)([?&](?:sig|[\w-]{0,20}signature)=)([\w%+/=-]+)"),
    "LOGIN_PASSWORD": re.compile(
        r"""(\b(?:sshpass|(?:docker|podman) +login\b[^\n;&|]{0,999}?) +-p *["']?)([^\s"'$]+)"""
    ),
    "WANDB_API_KEY": re.compile(r"(\bwandb +login +(?:--relogin +)?)(\w[\w-]+)"),
    "HF_TOKEN": re.compile(r"()(?<![\w/])(hf_[A-Za-z0-9]{16,})"),
    "SECRET": re.compile(
        r"()(?<![\w/-])((?:sk-|gh[opsu]_|github_pat_|glpat-|xox[bp]-|AKIA)"
        r"[\w-]{0,40}?[A-Za-z0-9]{16}[\w-]*)"
    ),
}
_MAY_HOLD_ONE = re.compile(
    rf"(?:{_ENDING})\b|://|bearer|authoriz|login|sshpass|curl|hf_|sk-|gh._|pat[-_]|xox|akia"
)
_OUR_VARIABLE = re.compile(rf"\$((?:[A-Z0-9_]*?(?:{_ENDING.upper()}))(?:_\d+)?)\b")
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|('[^']*')""")

# The words before "token" or "key" that make it a piece of text or a column of a data set.
_OF_TEXT = re.compile(
    r"(?:^|_)(?:EOS|BOS|EOT|EOD|PAD|UNK|SEP|CLS|MASK|SPECIAL|START|END|STOP|PER|FIRST|LAST|NEXT"
    r"|IMAGE|IMG|VIDEO|AUDIO|VISION|THINK|PLACEHOLDER|TEXT|INPUT|OUTPUT|LABEL|PROMPT|RESPONSE"
    r"|CHOSEN|REJECTED|DATA|JSON|SORT|CACHE|METRIC|PUBLIC|FORWARD|BACKWARD)_(?:TOKEN|KEY|PASS)$"
)
_SURELY_SECRET = re.compile(
    r"(?:SECRET|PASSW(?:OR)?D|PASSPHRASE"
    r"|(?:API|ACCESS|SECRET|PRIVATE|AUTH|LICENSE|MASTER|WANDB|OPENAI|HF|HUB)_?(?:KEY|TOKEN))$"
)
_NO_VALUE = re.compile(r"(?i:true|false|null|none)\W*|\$[({].*|\$[A-Z0-9_]+\b.*|\{\w+\}|`.*|")
_NUMBER_PATH_OR_MARKUP = re.compile(r"[-\d.]{1,7}\W*|[<\[{].*|[.~]{0,2}/.*")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_FURTHER_KEY = re.compile(r"(?!\d+$)\w[\w+=-]*")  # and not a flag, a file or a redirection
_SHORTEST_SOUGHT = 6  # a shorter value would be found in ordinary output


def _variable_for(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_").upper().lstrip("0123456789")


def is_secret(name: str, value: str) -> bool:
    """Returns whether a flag, variable or key of this name gives a secret with this value."""
    variable = _variable_for(name)
    if default := _WITH_DEFAULT.fullmatch(value):
        value = default[2]
    if not re.search(rf"(?:{_ENDING.upper()})$", variable) or _NO_VALUE.fullmatch(value):
        return False
    if _SURELY_SECRET.search(variable):
        return True
    if _OF_TEXT.search(variable) or _NUMBER_PATH_OR_MARKUP.fullmatch(value):
        return False
    if variable.endswith(("TOKEN", "CREDENTIAL", "CREDENTIALS")):
        return True
    is_environment = name.isupper() and variable.endswith(("KEY", "_PASS", "_PWD"))
    return is_environment or bool(_RANDOM.fullmatch(value))


class _Scrubber:
    """Gives each different secret in one command or text a variable of its own."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}  # by the secret that each stands for

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {key: self._entry(key, each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return self._words(value)
        return value

    def text(self, text: str) -> str:
        if not _MAY_HOLD_ONE.search(text.lower()):
            return text
        text = self._named(_WITH_DEFAULT.sub(self._without_default, text))
        for name, pattern in _BY_PLACE_OR_LOOK.items():
            text = pattern.sub(partial(self._placed, name), text)
        return text

    def _hidden(self, name: str, secret: str) -> str:
        if secret not in self.variables:
            variable, taken = _variable_for(name), set(self.variables.values())
            numbered = (f"{variable}_{n}" for n in range(2, len(taken) + 3))
            self.variables[secret] = next(v for v in (variable, *numbered) if v not in taken)
        return "$" + self.variables[secret]

    def _placed(self, name: str, match: re.Match[str]) -> str:
        return match[1] + self._hidden(name, match[2])

    def _without_default(self, match: re.Match[str]) -> str:
        if not is_secret(match[1], match[2].strip("\"'")):
            return match[0]
        self.variables.setdefault(match[2], match[1])
        return f"${{{match[1]}}}"

    def _named(self, text: str) -> str:
        pieces, done, position = [], 0, 0
        while match := _NAMED.search(text, position):
            name, (start, end) = match["name"], match.span("value")
            position = start  # a harmless value may hold another setting
            if match["value"][0] not in "\"'$" and (stop := _end_of_bare_value(match)):
                end = start + stop
            quoted = text[start:end]
            value = quoted[1:-1] if quoted[0] in "\"'" else quoted
            if re.match(r"\$\w", value) and not quoted.startswith("'"):
                continue
            while is_secret(name, value):
                quote = '"' if quoted[0] in "\"'" else ""
                pieces += [text[done:start], quote, self._hidden(name, value), quote]
                done = position = end
                several = _takes_several(name, match["separator"])
                further = _FURTHER_VALUE.match(text, end) if several else None
                if not further or not _FURTHER_KEY.fullmatch(value := further[2].strip("\"';")):
                    break
                quoted, start = further[2].rstrip(";"), further.start(2)
                end = start + len(quoted)
        return "".join([*pieces, text[done:]])

    def _entry(self, key: Any, value: Any) -> Any:
        """Of a mapping's keys, only the names of environment variables mark a secret."""
        if isinstance(value, str) and str(key).isupper() and is_secret(key, value):
            return self._hidden(key, value)
        return self.data(value)

    def _words(self, words: Sequence[Any]) -> list[Any]:
        scrubbed: list[Any] = []
        flag, first = "", False
        for word in words:
            if not isinstance(word, str):
                scrubbed.append(self.data(word))
                flag = ""
                continue
            further = _takes_several(flag, " ") and _FURTHER_KEY.fullmatch(word)
            if flag and (first or further) and not word.startswith("-") and is_secret(flag, word):
                scrubbed.append(self._hidden(flag, word))
                first = False
                continue
            assigned = _ASSIGNMENT.fullmatch(word)
            # A word with a space after its value may be a whole command line.
            if assigned and is_secret(*assigned.groups()) and (word[0] == "-" or " " not in word):
                scrubbed.append(f"{assigned[1]}={self._hidden(*assigned.groups())}")
            else:
                scrubbed.append(self.text(word))
            flag, first = word if re.fullmatch(r"--?[\w.-]+", word) else "", True
        return scrubbed


def _end_of_bare_value(match: re.Match[str]) -> int | None:
    """Returns where a value without quotes stops short of the next space, if it does."""
    in_a_query = match.string[match.start() - 1 : match.start()] in ("?", "&")
    stop = re.search(r"&" if in_a_query else r"(?:[;,)}]|&&)+$", match["value"])
    return stop.start() if stop else None


def _takes_several(name: str, separator: str) -> bool:
    """vLLM's `--api-key` takes any number of keys."""
    return name in ("--api-key", "--api_key") and "=" not in separator


def without_secrets(value: Any) -> Any:
    """Returns a text, a command's words or any JSON data, with a variable for each secret."""
    return _Scrubber().data(value)


def line_without_secrets(line: str) -> str:
    """Returns a line in which a shell fills in each secret's variable, also in single quotes."""
    scrubber = _Scrubber()
    scrubbed = scrubber.text(line)

    def outside(variable: re.Match[str]) -> str:
        return f"'\"{variable[0]}\"'" if variable[1] in scrubber.variables.values() else variable[0]

    return _QUOTED.sub(lambda m: _OUR_VARIABLE.sub(outside, m[0]) if m[1] else m[0], scrubbed)


def secrets_of(job: Any) -> dict[str, str]:
    """Returns the secrets that a job's programs are given, each with the name of its variable."""
    scrubber = _Scrubber()
    scrubber.data([job, os.environ])
    return {s: name for s, name in scrubber.variables.items() if len(s) >= _SHORTEST_SOUGHT}


def output_without_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """A program may print a secret with no name beside it, so `secrets` are also sought bare."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "$" + secrets[secret])
    return "".join(map(_Scrubber().text, text.splitlines(keepends=True)))


def split_at_secrets(word: str) -> list[str]:
    """Returns the word's plain pieces, with the name of a secret's variable between each two.

    A word that runs commands of its own is a shell's script, and that shell fills in its variables.
    """
    return [word] if "$(" in word or "`" in word else _OUR_VARIABLE.split(word)


def secret_variables(text: str) -> list[str]:
    """Returns the names of the variables that stand for secrets in a scrubbed text."""
    return list(dict.fromkeys(_OUR_VARIABLE.findall(text.replace("${", "$"))))


def with_secrets(value: Any) -> Any:
    """Returns stored data with each secret put back, from the variable that stands for it."""
    if isinstance(value, Mapping):
        return {key: with_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_secrets(each) for each in value]
    if not isinstance(value, str):
        return value
    pieces = split_at_secrets(value)
    if unset := [name for name in pieces[1::2] if name not in os.environ]:
        raise InvalidInput(
            f"A study holds no secrets, so its command has ${unset[0]} in place of one. "
            f"Set the environment variable {unset[0]} to it, and try again."
        )
    pieces[1::2] = [os.environ[name] for name in pieces[1::2]]
    return "".join(pieces)
