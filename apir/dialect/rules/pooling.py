"""Pooling, resampling, padding and patches of images, split by batch and channels."""

from __future__ import annotations

from apir.dialect.rule import Call, rule
from apir.dialect.rules.specs import aten, first_shape, labels, text
from apir.dialect.signature import Spec

# Each name, with the numbers of spatial dimensions that it has a kernel for.
_LINEAR = {
    "avg_pool{}d": (2, 3),
    "_adaptive_avg_pool{}d": (2, 3),
    "upsample_nearest{}d": (1, 2, 3),
    "_upsample_nearest_exact{}d": (1, 2, 3),
    "upsample_linear{}d": (1,),
    "upsample_bilinear{}d": (2,),
    "upsample_bicubic{}d": (2,),
    "_upsample_bilinear{}d_aa": (2,),
    "_upsample_bicubic{}d_aa": (2,),
    "upsample_trilinear{}d": (3,),
    "reflection_pad{}d": (1, 2, 3),
    "replication_pad{}d": (1, 2, 3),
}
_OTHERS = {"max_pool{}d_with_indices": (2, 3), "adaptive_max_pool{}d": (2, 3)}


def _register(name: str, spatial: int, is_linear: bool) -> None:
    def spec(call: Call) -> Spec | None:
        # An average of integers is rounded, so it is not linear.
        if (
            any(word in name for word in ("avg", "linear", "cubic"))
            and not call[call.slots[0][0]].dtype.is_floating_point
        ):
            return None
        batch = labels(len(first_shape(call)) - spatial)
        image = batch + ["_"] * spatial
        sizes = call.arguments.get("input_size")
        local = {"input_size": [*batch, *sizes[-spatial:]]} if sizes else {}
        return Spec(text([image] * len(call.shapes), [image] * len(call.results)), local=local)

    rule(getattr(aten, name).default, spec, linear="self" if is_linear else ())
    rule(getattr(aten, f"{name}_backward").default, spec, linear="grad_output")


for _name, _counts in (_LINEAR | _OTHERS).items():
    for _count in _counts:
        _register(_name.format(_count), _count, _name in _LINEAR)

rule(aten.im2col.default, "... c _ _ -> ... (c _) _", linear="self")
rule(aten.col2im.default, "... (c _) _ -> ... c _ _", linear="self")
rule(aten.max_unpool2d.default, "... _ _, ... _ _ -> ... _ _", linear="self")
rule(aten.max_unpool3d.default, "... _ _ _, ... _ _ _ -> ... _ _ _", linear="self")


def _register_sampling(spatial: int) -> None:
    name, points = f"grid_sampler_{spatial}d", " ".join(labels(spatial))
    image, grid, sampled = "n c" + " _" * spatial, f"n {points} _", f"n c {points}"
    rule(getattr(aten, name).default, f"{image}, {grid} -> {sampled}", linear="input")
    backward = getattr(aten, f"{name}_backward").default
    rule(backward, f"{sampled}, {image}, {grid} -> {image}, {grid}", linear="grad_output")


_register_sampling(2)
_register_sampling(3)
