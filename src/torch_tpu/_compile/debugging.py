"""What the compile option `debug_callback` is given."""

import dataclasses

from torch import fx


@dataclasses.dataclass
class CompileDebug:
    """One graph's code at each stage. The backward lists fill when backward first runs."""

    pre_autograd_fx_code: list[str] = dataclasses.field(default_factory=list)
    pre_autograd_fx_readable: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_forward_code: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_forward_readable: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_backward_code: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_backward_readable: list[str] = dataclasses.field(default_factory=list)

    def note(self, stage: str, graph: fx.GraphModule) -> None:
        getattr(self, f"{stage}_code").append(graph.code)
        getattr(self, f"{stage}_readable").append(graph.print_readable(print_output=False))
