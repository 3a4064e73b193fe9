"""What every kernel has from the process that it is forked from."""

import gc
import importlib
import io

import matplotlib.figure
import pandas

from . import python_kernel

for name in ("ipykernel.kernelapp", f"{__package__}.bash_kernel", f"{__package__}.node_kernel"):
    importlib.import_module(name)

# These libraries import much of themselves only when it is first used.
frame = pandas.read_csv(io.StringIO("a,b\n1,2.5\n2,1.5\n"))
frame.groupby("a").sum().describe().to_html()
figure = matplotlib.figure.Figure()
frame.plot(ax=figure.subplots(), title="warm")
figure.savefig(io.BytesIO(), format="png", bbox_inches="tight")
python_kernel.chart_of(figure)

# A collection writes to every object that it looks at, and so would end the sharing of its page.
gc.collect()
gc.freeze()
