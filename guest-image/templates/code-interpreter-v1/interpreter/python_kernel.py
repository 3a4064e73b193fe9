"""IPython, with the results that E2B's clients expect, and with generators of each clone's own."""

import ctypes
import json
import os
import random
import socket
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy.random
import orjson
import pandas
from e2b_charts import chart_figure_to_dict
from ipykernel.ipkernel import IPythonKernel
from IPython.core.formatters import BaseFormatter
from IPython.display import display
from matplotlib.figure import Figure
from PIL import Image
from traitlets import ObjectName

from .languages import Changes, User
from .outputs import CHART, DATA
from .packing import encodable

#: A larger value is shown as text and HTML alone, which are cut short.
MAX_CELLS = 1_000_000
ROOT = {"name": "root", "uid": 0, "gid": 0, "groups": [0], "home": "/root"}
PR_SET_DUMPABLE = 4


def plain(value: object) -> Any:
    """As JSON has it: NaN is null, and a time is a string."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return json.loads(orjson.dumps(encodable(value), default=plain_scalar, option=options))


def plain_scalar(value: object) -> object:
    if value is pandas.NA or value is pandas.NaT:
        return None
    return value.tolist() if isinstance(value, numpy.ndarray) else str(value)


def data_of(frame: pandas.DataFrame) -> Any:
    """A name that comes again gets a number, as `read_csv` gives it: `a`, `a.1`."""
    if frame.size > MAX_CELLS:
        return None
    names, columns = {str(name) for name in frame.columns}, dict[str, Any]()
    for name, column in frame.items():
        key, number = str(name), 0
        while key in columns or (number and key in names):
            number += 1
            key = f"{name}.{number}"
        columns[key] = column.tolist()
    return plain(columns)


def chart_of(figure: Figure) -> Any:
    return plain(chart_figure_to_dict(figure))


def json_of(value: dict[Any, Any] | list[Any]) -> Any:
    return plain(value) if len(value) <= MAX_CELLS else None


def optional(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A value that lacks one format still has its others, and its cell has not failed.
    The cell did not ask for the conversion, so its warnings are not the cell's either."""

    def attempt(value: object) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return convert(value)
        except Exception:
            return None

    return attempt


class Structured(BaseFormatter):
    print_method = ObjectName("_repr_structured_")
    _return_type = (dict, list)


def show_pictures() -> None:
    """A picture that a cell shows, or saves to a file, is one of its results."""
    save = Image.Image.save

    def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        # Not for the libraries, such as matplotlib, that save through this one.
        if (
            isinstance(fp, str | os.PathLike)
            and sys._getframe(1).f_globals["__name__"] == "__main__"
        ):
            display(image)

    Image.Image.save = save_and_show
    Image.Image.show = lambda image, title=None: display(image)


class Python(IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        assert self.shell
        self._seeded_as = ""
        self.shell.events.register("pre_execute", self._reseed)
        shown = self.shell.display_formatter
        shown.formatters[DATA] = Structured(parent=shown)
        shown.formatters[DATA].for_type(pandas.DataFrame, optional(data_of))
        # Selecting a backend removes what was registered for figures, but leaves their methods.
        shown.formatters[CHART] = Structured(parent=shown, print_method="_repr_chart_")
        Figure._repr_chart_ = optional(chart_of)
        for container in (dict, list):
            shown.formatters["application/json"].for_type(container, optional(json_of))
        show_pictures()
        # IPython's own would let the cell run on, and end the kernel during a later one.
        self.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
        self.shell.ask_exit = sys.exit

    def _reseed(self) -> None:
        """A clone has its template's state and a fork its parent's, but each has its own name."""
        if self._seeded_as != (hostname := socket.gethostname()):
            self._seeded_as = hostname
            random.seed()
            numpy.random.seed()

    def become(self, user: User | None) -> None:
        """Root stays the saved user, so that the kernel can change back. A program that it starts
        can't. So cells of both users share one warm kernel and its variables."""
        account: User = user or ROOT
        os.setresuid(0, 0, 0)
        os.setgroups(account["groups"])
        os.setresgid(account["gid"], account["gid"], account["gid"])
        os.setresuid(account["uid"], account["uid"], 0)
        # The change has given this process's files in /proc to root.
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        os.environ.update(HOME=account["home"], USER=account["name"], LOGNAME=account["name"])
        # Magics such as %cd write there, so it must be the user's own.
        assert self.shell
        self.shell.db = type(self.shell.db)(f"/var/tmp/.sandboxd-ipython-{account['uid']}")

    def set_variables(self, changes: Changes) -> None:
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
