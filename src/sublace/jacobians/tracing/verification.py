"""Checks recognised sites against autograd, and remembers the result for graphs of one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sublace.base.torch_internals import output_shape
from sublace.base.transfers import read_together, send
from sublace.jacobians.factored import Factored, OuterProduct, take_entries
from sublace.jacobians.tracing.graph import Graph
from sublace.jacobians.tracing.layout import Layout, Regular
from sublace.jacobians.tracing.ownership import example_tags, find_layout, find_owners
from sublace.jacobians.tracing.site import Site

_CHECKED_ENTRIES = 64
_SHARED = "it is transformed before it meets the examples"
_MISMATCH = "it failed the check against autograd"

Sites = Mapping[str, Sequence[Site]]
"""The sites of each parameter, by its name."""
PlacedSites = list[tuple[Site, Layout]]
"""One parameter's sites, each with the layout that says which example owns each of its rows."""
Plan = PlacedSites | str
"""How a parameter is differentiated: its placed sites, or why it takes the generic path."""


@dataclass
class Verifier:
    """Finds each site's layout and checks its Jacobian, as seldom as the graphs' forms allow."""

    # Both by the graph's form. A layout of None is that of a site whose rows are shared.
    _layouts: dict[int, list[Regular | None]] = field(default_factory=dict)
    _failures: dict[int, set[str]] = field(default_factory=dict)
    # A single example cannot show that rows are shared, and should be treated like any other.
    _shared: set[str] = field(default_factory=set)

    def place(self, graph: Graph, sites: Sites) -> dict[str, Plan]:
        """Return each parameter's sites with their layouts, or why they cannot be trusted."""
        flat = [site for own in sites.values() for site in own]
        form = hash((graph.form(), *((name, len(own)) for name, own in sites.items())))
        layouts = self._recall(graph, flat, form) if flat else []
        if layouts is None:
            layouts = self._examine(graph, sites, flat, form)
        placed = _pair_with_layouts(sites, layouts)
        self._shared |= sites.keys() - placed.keys()
        reasons = dict.fromkeys(self._failures.get(form, ()), _MISMATCH)
        reasons |= dict.fromkeys(self._shared if len(graph.output) == 1 else (), _SHARED)
        return {name: reasons.get(name) or placed.get(name, _SHARED) for name in sites}

    def _recall(self, graph: Graph, sites: list[Site], form: int) -> list[Layout | None] | None:
        """Return the sites' layouts from an earlier graph of this form, or None if in doubt."""
        examples = len(graph.output)
        if examples == 1 and form in self._failures:
            return [Regular(1, 1, _count_rows(site)) for site in sites]
        if form not in self._layouts or graph.may_reorder({site.node for site in sites}):
            return None
        layouts: list[Layout | None] = []
        for site, known in zip(sites, self._layouts[form], strict=True):
            layouts.append(known and known.resized(examples, _count_rows(site)))
            if known and not layouts[-1]:
                return None
        return layouts

    def _examine(
        self, graph: Graph, sites: Sites, flat: list[Site], form: int
    ) -> list[Layout | None]:
        """Find the layouts of the sites, listed in `flat`, by backward passes with tagged examples.

        It remembers conclusive layouts. The first time that it meets a form, it also records which
        parameters' Jacobians disagree with autograd.
        """
        output, examples = graph.output.detach(), len(graph.output)
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randn(output.shape, generator=generator), *example_tags(examples)
        cotangent, *weights = (send(each, output.device, output.dtype) for each in drawn)
        per_example = (-1,) + (1,) * (cotangent.dim() - 1)
        cotangents = [cotangent * weight.view(per_example) for weight in weights]
        nodes = [site.node for site in flat]
        checked = [] if form in self._failures else list(sites)

        plain = graph.gradients(nodes, cotangent)
        first = graph.gradients(nodes + [graph.leaves[name] for name in checked], cotangents[0])
        tagged = [first, *(graph.gradients(nodes, other) for other in cotangents[1:])]
        layouts, reusable = _find_layouts(flat, plain, tagged, examples)
        if reusable:
            self._layouts[form] = [each if isinstance(each, Regular) else None for each in layouts]

        placed, gradients = _pair_with_layouts(sites, layouts), dict(zip(flat, plain, strict=True))
        self._failures.setdefault(form, set()).update(
            name
            for name, expected in zip(checked, first[len(nodes) :], strict=True)
            if name in placed
            and not _matches_autograd(placed[name], gradients, weights[0], expected, generator)
        )
        return layouts


def _find_layouts(
    sites: list[Site], plain: list[Tensor], tagged: list[list[Tensor]], examples: int
) -> tuple[list[Layout | None], bool]:
    """Return the sites' layouts, from their gradients, and whether all are conclusive."""
    if examples == 1:
        return [Regular(1, 1, _count_rows(site)) for site in sites], False
    owners: list[Tensor] = []
    places, before = [], list[Tensor]()
    for number, site in enumerate(sites):
        rows = [site.rows(found[number][None])[0].flatten(1) for found in (plain, *tagged)]
        if not (before and all(map(_is_same_view, rows, before))):  # as a bias's often are
            owners.append(find_owners(rows[0], rows[1:]))
        places.append(len(owners) - 1)
        before = rows
    found = [find_layout(each, examples, plain[0].device) for each in read_together(owners)]
    return [found[place][0] for place in places], all(conclusive for _, conclusive in found)


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors read the same memory in the same way."""
    alike = first.shape == second.shape and first.stride() == second.stride()
    return alike and first.data_ptr() == second.data_ptr()


def _count_rows(site: Site) -> int:
    """Count the rows, such as images or tokens, that a site's operation treats separately."""
    return site.rows(torch.empty(1, *output_shape(site.node), device="meta")).shape[1]


def _pair_with_layouts(sites: Sites, layouts: Sequence[Layout | None]) -> dict[str, PlacedSites]:
    """Pair each site with its layout, and leave out any parameter with a site that has none."""
    remaining, placed = iter(layouts), {}
    for name, own in sites.items():
        pairs = [(site, layout) for site in own if (layout := next(remaining)) is not None]
        if len(pairs) == len(own):
            placed[name] = pairs
    return placed


def assemble_jacobian(
    placed: PlacedSites, gradients: Sequence[Tensor], size: int
) -> Factored | Tensor:
    """Build the Jacobian of a parameter of `size` weights from each site's (pass, ...) gradient."""
    terms = [site.term(g, layout) for (site, layout), g in zip(placed, gradients, strict=True)]
    if explicit := [term for term in terms if isinstance(term, Tensor)]:
        return sum(explicit[1:], explicit[0])
    return Factored.of([term for term in terms if isinstance(term, OuterProduct)], size)


def _matches_autograd(
    placed: PlacedSites,
    gradients: Mapping[Site, Tensor],
    weights: Tensor,
    expected: Tensor,
    generator: torch.Generator,
) -> bool:
    """Say whether the sites' per-example Jacobians add up to autograd's gradient, up to rounding.

    Each example counts with its entry of `weights`. Only a sample of the entries of `expected`,
    which is autograd's gradient, is compared.
    """
    expected = expected.flatten()
    dtype = torch.promote_types(expected.dtype, torch.float32)
    # Random entries, and the largest one of each stretch: an embedding's are mostly zero.
    stretch = -(-len(expected) // _CHECKED_ENTRIES)
    stretches = expected[: len(expected) // stretch * stretch].view(-1, stretch)
    largest = stretches.argmax(1).cpu() + stretch * torch.arange(len(stretches))
    random = torch.randint(len(expected), (_CHECKED_ENTRIES,), generator=generator)
    entries = torch.cat([largest, random])

    def at_entries(placed: PlacedSites, found: list[Tensor]) -> Tensor:
        one_pass = [gradient[None].to(dtype) for gradient in found]
        jacobian = assemble_jacobian(placed, one_pass, len(expected))
        rows = take_entries(jacobian, entries)
        assert isinstance(rows, Tensor)
        return rows[0]

    found = [gradients[site] for site, _ in placed]
    total = weights.to(dtype) @ at_entries(placed, found)
    error = (total - expected[send(entries, expected.device)]).abs()
    precision = max((torch.finfo(t.dtype) for t in (expected, *found)), key=lambda info: info.eps)

    def is_rounding(magnitude: Tensor) -> bool:
        slack = precision.eps**0.5 * (magnitude + magnitude.max() * precision.eps**0.25)
        return bool((error <= slack + precision.tiny).all())

    if is_rounding(total.abs()):
        return True
    # Rounding is relative to the terms of a sum, which may cancel, as for an attention key's bias.
    unsigned = [
        (site if site.inputs is None else replace(site, inputs=site.inputs.abs()), layout)
        for site, layout in placed
    ]
    terms = at_entries(unsigned, [gradient.abs() for gradient in found]).abs()
    return is_rounding(weights.abs().to(dtype) @ terms)
