"""Tell a journal's path from a database URL, and keep a password out of what is shown or stored.

A mistyped address may hold its password anywhere, so no refusal repeats any of it.
"""

import os
import re
from urllib.parse import unquote

from autotune.errors import InvalidInput

_URL_PASSWORD = re.compile(r"(?<=://)([^:/@]*):(.*)(?=@)")
_QUERY_PASSWORD = re.compile(r"(?<=[?&])(?:ssl)?(?:password|passwd|pwd)=([^&]*)&?", re.IGNORECASE)
_PASSWORD_KEY = re.compile(r"(password|passwd|pwd)\s*[=:]", re.IGNORECASE)
_SQLITE_URL = re.compile(r"sqlite(?:\+\w+)?://(?:/(.*))?")
_SERVER_URL = re.compile(
    r"""(?!sqlite)[a-z][\w+]*://
    (?!.*:.*\?\w+=.*@)                          # SQLAlchemy would read a host after this @
    ([\w.%+$-]*(:[^@]*)?@)?                     # user and password
    ([\w.%-]*|\[[\w:.%]+\])(:\d{1,5})?          # host and port
    (/[\w.%+$-]*)?                              # database
    (\?(\w+=[^&]*(&|$))*)?""",
    re.VERBOSE,
)
_LIKE_A_DATABASE = re.compile(
    r"""^\W*(jdbc|postgres(ql)?|mysql|mariadb|sqlite3?)(\+\w+)?(:|;|//)
    | :.*@ | @.*:                               # user:password@host, or user/password@host:port
    | :\d+:.*:                                  # a line of ~/.pgpass
    | (^|[\s;])(host|hostaddr|dbname|user|server|database)\s*=([^/]*$|.*[\s;])""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def resembles_database(text: str) -> bool:
    """Whether this is a database's address, well formed or not, rather than a name or a path."""
    if "://" in text or _PASSWORD_KEY.search(unquote(text)):
        return True
    in_a_folder = os.path.isabs(text) and os.path.isdir(os.path.dirname(text))
    surely_a_path = in_a_folder or text.startswith(("./", ".\\"))
    return not surely_a_path and bool(_LIKE_A_DATABASE.search(text))


def checked_address(address: object) -> str:
    """The text of a path, or of a URL whose password `without_password` is sure to find."""
    text = path_text(address, "storage must be a file or a database URL")
    if sqlite := _SQLITE_URL.fullmatch(text):
        mistyped = resembles_database(sqlite[1] or "")
    elif _SERVER_URL.fullmatch(text):
        mistyped = bool(_PASSWORD_KEY.search(unquote(without_password(text))))
    else:
        mistyped = resembles_database(text)
    if mistyped:
        raise InvalidInput(
            "The storage looks like a mistyped database address. It is not repeated here, since it "
            "may hold a password. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with %40 "
            "for an @ inside a part, or sqlite:///FILE. If it is a file, write ./ before it."
        )
    return text


def path_text(value: object, requirement: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise InvalidInput(f"{requirement}, not a value of type {type(text).__name__}.")
    try:
        if b"\0" not in os.fsencode(text):
            return text
    except UnicodeEncodeError:
        raise InvalidInput(f"{requirement} that this locale can spell. Set PYTHONUTF8=1.") from None
    raise InvalidInput(f"{requirement}, without a null character.")


def without_password(address: str) -> str:
    """The URL as it may be shown and stored. libpq then takes the password from PGPASSWORD."""
    if "://" not in address:
        return address
    return _URL_PASSWORD.sub(r"\1", _QUERY_PASSWORD.sub("", address).rstrip("?&"))


def passwords_in(url: str) -> list[str]:
    """Each as it was typed and as it is sent."""
    typed = [match[2] for match in _URL_PASSWORD.finditer(_QUERY_PASSWORD.sub("", url))]
    typed += _QUERY_PASSWORD.findall(url)
    return [form for password in typed if password for form in (password, unquote(password))]
