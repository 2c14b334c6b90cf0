"""A run in float64 `transformers`: one row at a time, on one process, with full logits."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, silu

from nemo_kd.config.objective import BalancerConfig, LossConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.verification import formulas
from nemo_kd.verification.adapters import Adapters
from nemo_kd.verification.answers import answer_metrics
from nemo_kd.verification.cases import TOKENS
from nemo_kd.verification.inputs import Row
from nemo_kd.verification.own_tokens import OwnTokens

_STACKS = {"gpt2": ("transformer.h", "transformer.ln_f"), "mamba2": ("backbone.layers", "backbone.norm_f")}
_LAYER_PARTS = {
    "": "",
    ".input_layernorm": ".input_layernorm",
    ".self_attention": ".self_attn.o_proj",
    ".self_attention.linear_proj": ".self_attn.o_proj",
    ".pre_mlp_layernorm": ".post_attention_layernorm",
    ".mlp": ".mlp",
    ".mlp.linear_fc2": ".mlp",
}


def load(folder: Path | str, dtype: torch.dtype = torch.float64) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
    for name, module in model.named_modules():
        if name.endswith("mixer.norm"):
            module.register_forward_hook(functools.partial(_norm_by_group, model.config.n_groups))
        if type(module).__name__ == "DeepseekV3TopkRouter" and dtype == torch.float64:  # it always computes in fp32
            module.register_forward_hook(_in_float64)
    return model


def _norm_by_group(groups: int, norm: Any, inputs: tuple[Tensor, Tensor], _: Tensor) -> Tensor:
    """Mamba's gated norm as the CUDA kernels have it. Without those, `transformers` takes it over the whole width."""
    gated = (inputs[0] * silu(inputs[1])).unflatten(-1, (groups, -1))
    return norm.weight * (gated / (gated.square().mean(-1, keepdim=True) + norm.variance_epsilon).sqrt()).flatten(-2)


def _in_float64(_: object, __: object, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.double() if each.is_floating_point() else each for each in outputs)


def _module(model: Any, megatron_name: str) -> Any:
    layers, final_norm = _STACKS.get(model.config.model_type, ("model.layers", "model.norm"))
    if match := re.fullmatch(r"decoder\.layers\.(\d+)(.*)", megatron_name):
        return model.get_submodule(f"{layers}.{match[1]}{_LAYER_PARTS[match[2]]}")
    return model.get_submodule(
        {"embedding": "model.embed_tokens", "decoder.final_layernorm": final_norm}[megatron_name]
    )


def _router_loss(model: Any, rows: list[Row]) -> Tensor:
    """For each counted token, E·Σ f·p: f is each expert's share of the picks of the row's counted tokens."""
    per_token = []
    for row in rows:
        counted = torch.tensor(row["labels"][1:]) != -100
        for logits in model(torch.tensor([row["input_ids"][:-1]]), output_router_logits=True).router_logits:
            picks = logits[counted].topk(model.config.num_experts_per_tok).indices.flatten()
            shares = picks.bincount(minlength=logits.size(1)).double() / len(picks)
            per_token.append(logits.size(1) * logits[counted].double().softmax(-1) @ shares)
    return torch.cat(per_token).mean()


def _outputs(model: Any, names: list[str], rows: list[Row], tokens: int) -> dict[str, Tensor]:
    """The logits and the named layers' outputs, at the counted tokens of all rows."""
    outputs: dict[str, list[Tensor]] = {name: [] for name in ["logits", *names]}

    def keep(name: str) -> Any:
        def hook(module: object, inputs: object, output: Any) -> None:
            outputs[name].append((output[0] if isinstance(output, tuple) else output)[0])

        return _module(model, name).register_forward_hook(hook)

    hooks = [keep(name) for name in set(names)]
    for row in rows:
        outputs["logits"].append(model(torch.tensor([row["input_ids"][:-1]])).logits[0, :, :tokens])
    for hook in hooks:
        hook.remove()
    counted = torch.tensor([label != -100 for row in rows for label in row["labels"][1:]])
    return {name: torch.cat(parts)[counted].double() for name, parts in outputs.items()}


class Reference:
    """With another `dtype`, the models hold their weights and states in that, which shows what rounding alone does."""

    def __init__(
        self,
        config: RunConfig,
        projections: list[Tensor],
        dtype: torch.dtype = torch.float64,
        own: OwnTokens | None = None,
    ) -> None:
        self.config, self.own = config, own
        paths = (config.student.path, config.teacher.path or config.student.path)  # a teacher need not be a model
        self.student, self.teacher = (load(str(path), dtype) for path in paths)
        late = [f"decoder.layers.{model.config.num_hidden_layers - 3}" for model in (self.student, self.teacher)]
        named = {"none": [], "final": [["decoder.final_layernorm"] * 2], "minitron": [["embedding"] * 2, late]}
        self.pairs = config.pairs.layers or named[config.pairs.name]
        self.projections = [weight.detach().to(dtype).requires_grad_() for weight in projections]
        self.adapters = Adapters(self.student, config.student.lora, config.seed) if config.student.lora.rank else None

    def weights(self) -> dict[str, Tensor]:
        projections = {f"projection {index}": weight for index, weight in enumerate(self.projections)}
        return dict(self.student.named_parameters()) | projections | (self.adapters.exported() if self.adapters else {})

    def terms(self, rows: list[Row]) -> dict[str, Tensor]:
        logit_layers = self.config.loss.layers
        tapped = [*self.pairs, *([logit_layers] if logit_layers else [])]
        sizes = (len(self.own.student.units), len(self.own.teacher.units)) if self.own else (TOKENS, TOKENS)
        ours = _outputs(self.student, [pair[0] for pair in tapped], rows, sizes[0])
        with torch.no_grad():
            theirs = _outputs(
                self.teacher, [pair[1] for pair in tapped], [row.get("teacher", row) for row in rows], sizes[1]
            )
        labels = torch.tensor([label for row in rows for label in row["labels"][1:] if label != -100])

        hidden = torch.zeros((), dtype=torch.float64)
        for index, (student, teacher, *kind) in enumerate(self.pairs):
            state = ours[student]
            if self.projections:
                projection = self.projections[index if len(self.projections) > 1 else 0]
                state = (state.to(projection.dtype) @ projection.T).double()
            hidden = hidden + formulas.distance("".join(kind), state, theirs[teacher]).mean() / len(self.pairs)
        student, teacher = logit_layers or ("logits", "logits")
        terms = {"kd_hidden": hidden, "lm": cross_entropy(ours["logits"], labels), "tokens": torch.tensor(len(labels))}
        if self.own and self.own.is_across:
            return terms | self.own.terms(self.config.loss, ours["logits"], theirs["logits"], rows)
        return terms | {
            "kd_logits": formulas.divergence(self.config.loss, ours[student], theirs[teacher]).mean(),
            "kl": formulas.divergence(LossConfig(), ours["logits"], theirs["logits"]).mean(),
            "teacher_lm": cross_entropy(theirs["logits"], labels),
            "top1_agreement": (ours["logits"].argmax(-1) == theirs["logits"].argmax(-1)).double().mean(),
        }

    def train(self, given: list[Row], answer: Callable[[Any, int], list[Row]] | None = None) -> list[dict[str, float]]:
        """Each step takes all the rows, or if on-policy `answer(student, step)`. Returns what each step must log."""
        optim = self.config.optim
        held = [*(self.adapters.trained() if self.adapters else self.student.parameters()), *self.projections]
        weights = [weight.detach().double().clone() for weight in held]  # the optimizer's own
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=optim.lr, betas=(optim.beta1, optim.beta2), eps=optim.eps)
        metrics: list[dict[str, float]] = []
        previous: dict[bool, dict[str, float]] = {}  # of each kind of step
        steps = self.config.trainer.max_steps or 0
        for step in range(1, steps + 1):
            for group in optimizer.param_groups:
                group["lr"] = optim.rate(step, steps)
            on_policy, rows, balancer = self.config.on_policy.includes(step), given, self.config.balancer
            if on_policy and answer:
                rows = answer(self.student, step)
                balancer = BalancerConfig() if balancer.name == "matched" else balancer.model_copy(update={"alpha": 1})
            terms = self.terms(rows)
            values = {name: term.item() for name, term in terms.items()} | (answer_metrics(rows) if on_policy else {})
            loss = formulas.total(balancer, terms, previous.get(on_policy, values))
            previous[on_policy] = values
            loss.backward()
            if hasattr(self.student.config, "num_experts_per_tok"):
                router = _router_loss(self.student, rows)
                factor = (
                    0.01 if self.config.student.router_loss_weight is None else self.config.student.router_loss_weight
                )
                (factor * self.student.config.num_hidden_layers * router).backward()
                values["router"] = router.item()
            for weight, source in zip(weights, held, strict=True):
                weight.grad, source.grad = None if source.grad is None else source.grad.double(), None
            norm = torch.nn.utils.clip_grad_norm_(weights, optim.clip_grad or torch.inf)
            optimizer.step()
            for weight, target in zip(weights, held, strict=True):
                target.data.copy_(weight)
            values |= {"loss": loss.item(), "grad_norm": norm.item()}
            metrics.append({name: values[name] for name in values.keys() - _unlogged(balancer)})
        return metrics


def _unlogged(balancer: BalancerConfig) -> set[str]:
    names = {"kl", "tokens", "teacher_lm", "top1_agreement", "bits_per_byte", "teacher_bits_per_byte"}
    names |= {"kd_logits", "kd_hidden", "aligned_share"} if balancer.alpha == 0 else set()
    return names | ({"lm"} if balancer.alpha in (None, 1) and balancer.name != "matched" else set())
