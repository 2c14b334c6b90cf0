"""A run in float64 `transformers`: on one process, with no packing, and with full logits."""

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, silu

from nemo_kd.checkpoints.scratch import first_matrix
from nemo_kd.config.objective import BalancerConfig, LossConfig
from nemo_kd.config.schema import RunConfig
from nemo_kd.config.teachers import TeacherConfig
from nemo_kd.losses.objective import PairLoss
from nemo_kd.verification import formulas
from nemo_kd.verification.cases import TOKENS
from nemo_kd.verification.inputs import LabeledRow, loss_tokens, padded
from nemo_kd.verification.own_tokens import OwnTokens

_LAYER_PARTS = {
    "": "",
    ".input_layernorm": ".input_layernorm",
    ".self_attention": ".self_attn.o_proj",
    ".mlp": ".mlp",
    ".mlp.linear_fc2": ".mlp",
}
_LORA_TARGETS = {
    "linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "linear_proj": ("self_attn.o_proj",),
    "linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "linear_fc2": ("mlp.down_proj",),
}
# What a module's trained tensors are called in `adapter/`.
_FIRST, _SECOND = "base_model.model.{}.lora_A.weight", "base_model.model.{}.lora_B.weight"
_TOKEN_ROWS = "base_model.model.{}.token_adapter.trainable_tokens_delta"


def load(folder: Path | str, dtype: torch.dtype = torch.float64) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
    if hasattr(model, "set_experts_implementation"):  # the default of transformers 5 takes no float64
        model.set_experts_implementation("eager")
    for name, module in model.named_modules():
        if name.endswith("mixer.norm"):
            module.register_forward_hook(functools.partial(_norm_by_group, model.config.n_groups))
        if type(module).__name__ == "DeepseekV3TopkRouter" and dtype == torch.float64:  # it always computes in fp32
            module.register_forward_hook(lambda _, __, routing: (routing[0], routing[1].double(), *routing[2:]))
    return model


def _norm_by_group(groups: int, norm: Any, inputs: tuple[Tensor, Tensor], _: Tensor) -> Tensor:
    """Mamba's gated norm as the CUDA kernels have it. Without those, `transformers` takes it over the whole width."""
    gated = (inputs[0] * silu(inputs[1])).unflatten(-1, (groups, -1))
    return norm.weight * (gated / (gated.square().mean(-1, keepdim=True) + norm.variance_epsilon).sqrt()).flatten(-2)


def _hooked(model: Any, megatron_name: str, keep: Callable[[Any], None]) -> Any:
    layers = next(part for part in model.get_decoder().modules() if isinstance(part, torch.nn.ModuleList))
    if match := re.fullmatch(r"decoder\.layers\.(\d+)(.*)", megatron_name):
        module = layers.get_submodule(match[1] + _LAYER_PARTS[match[2]])
        return module.register_forward_hook(lambda _, __, output: keep(output))
    reader = {"embedding": layers[0], "decoder.final_layernorm": model.get_output_embeddings()}[megatron_name]
    return reader.register_forward_pre_hook(lambda _, inputs: keep(inputs))


def _inputs(rows: list[LabeledRow]) -> tuple[Tensor, Tensor]:
    """The ids and the loss mask, each [rows, positions]."""
    ids, labels = padded([row["input_ids"][:-1] for row in rows], 0), padded([row["labels"][1:] for row in rows], -100)
    return ids, labels != -100


def _outputs(model: Any, names: list[str], rows: list[LabeledRow], tokens: int) -> dict[str, Tensor]:
    """The logits and the named layers' outputs, at the loss tokens of all rows."""
    (ids, mask), outputs = _inputs(rows), {}

    def keep(name: str, output: Any) -> None:
        outputs[name] = output[0] if isinstance(output, tuple) else output

    hooks = [_hooked(model, name, functools.partial(keep, name)) for name in names]
    outputs["logits"] = model(ids).logits[..., :tokens]
    for hook in hooks:
        hook.remove()
    return {name: output[mask].double() for name, output in outputs.items()}


def _router_loss(model: Any, rows: list[LabeledRow], sequences: list[list[int]]) -> Tensor:
    """For each loss token, E·Σ f·p: f is each expert's share of the picks of its sequence's loss tokens."""
    (ids, mask), per_token = _inputs(rows), []
    for of_layer, together in itertools.product(model(ids, output_router_logits=True).router_logits, sequences):
        logits = of_layer.unflatten(0, ids.shape)[together][mask[together]]
        picks = logits.topk(model.config.num_experts_per_tok).indices.flatten()
        shares = picks.bincount(minlength=logits.size(1)).double() / len(picks)
        per_token.append(logits.size(1) * logits.double().softmax(-1) @ shares)
    return torch.cat(per_token).mean()


class Reference:
    """With another `dtype`, the models hold their weights and states in that, which shows what rounding alone does."""

    def __init__(self, config: RunConfig, dtype: torch.dtype = torch.float64, own: OwnTokens | None = None) -> None:
        self.config, self.dtype, self.own = config, dtype, own
        self.student = load(str(config.student.path), dtype)
        self.teacher = load(config.teacher.path or str(config.student.path), dtype).requires_grad_(False)
        if config.teacher.real_quant_cfg:
            round_to_fp8(self.teacher, config.teacher)
        self._several = {
            name: type(self)(each, dtype, own and own.of(name)) for name, each in config.by_teacher.items() if name
        }
        for each in self._several.values():
            each.student = self.student
        late = [f"decoder.layers.{model.config.num_hidden_layers - 3}" for model in (self.student, self.teacher)]
        named = {"none": [], "final": [["decoder.final_layernorm"] * 2], "minitron": [["embedding"] * 2, late]}
        self.pairs = config.pairs.layers or named[config.pairs.name]
        self._tokens = torch.tensor(sorted(map(int, config.student.lora.tokens or ())))
        self._projections = self._first_projections()
        self._held: dict[str, Tensor] = dict(self.student.named_parameters()) | self._projections
        self.initial = {name: weight.detach().double().clone() for name, weight in self._held.items()}
        # The optimizer's own weights, from which each step makes those that the model holds.
        names = self._projections if config.student.lora.rank else self.initial
        self.trained = {name: self.initial[name].clone().requires_grad_() for name in names} | self._first_adapters()

    def _as_started(self, weight: Tensor) -> Tensor:
        """Random starting values are the run's own, and so have its precision."""
        return weight.detach().to(torch.bfloat16 if self.config.trainer.precision == "bf16" else torch.float32)

    def _first_projections(self) -> dict[str, Tensor]:
        objective, widths = self.config.objective(), (self.student.config.hidden_size, self.teacher.config.hidden_size)
        loss = PairLoss(objective.pairs, *widths, shared=objective.shared_projection, seed=self.config.seed)
        weights = (self._as_started(weight).to(self.dtype).requires_grad_() for weight in loss.parameters())
        return {f"projection {index}": weight for index, weight in enumerate(weights)}

    def _first_adapters(self) -> dict[str, Tensor]:
        """For a model with Llama's names. The layers that Megatron fuses share their first matrix."""
        if not (lora := self.config.student.lora).rank:
            return {}
        adapters: dict[str, Tensor] = {}
        targets = lora.targets_in(has_experts=hasattr(self.student.config, "num_experts_per_tok"))
        for layer, target in itertools.product(range(self.student.config.num_hidden_layers), targets):
            modules = [f"model.layers.{layer}.{module}" for module in _LORA_TARGETS[target]]
            inputs = self.initial[f"{modules[0]}.weight"].size(1)
            first = self._as_started(first_matrix(lora.rank, inputs, self.config.seed, layer, target)).double()
            for module in modules:
                second = first.new_zeros(len(self.initial[f"{module}.weight"]), lora.rank)
                adapters |= {_FIRST.format(module): first, _SECOND.format(module): second}
        for module in ("model.embed_tokens", "lm_head"):
            if lora.tokens and f"{module}.weight" in self.initial:  # a tied output layer has no weight of its own
                adapters[_TOKEN_ROWS.format(module)] = self.initial[f"{module}.weight"][self._tokens]
        return {name: weight.requires_grad_() for name, weight in adapters.items()}

    def effective(self, name: str) -> Tensor:
        """The weight that the model computes with, as a function of the trained ones."""
        weight, module = self.trained.get(name, self.initial[name]), name.removesuffix(".weight")
        if (first := self.trained.get(_FIRST.format(module))) is not None:
            return weight + self.config.student.lora.scale * self.trained[_SECOND.format(module)] @ first
        if (rows := self.trained.get(_TOKEN_ROWS.format(module))) is not None:
            return weight.index_copy(0, self._tokens, rows)
        return weight

    def weights(self) -> dict[str, Tensor]:
        """The projections, and the others under their names in `hf/` and `adapter/`."""
        weights = {name: self.effective(name) for name in self.initial} | self.trained
        return {name: weight.detach().to(self.dtype, copy=True) for name, weight in weights.items()}

    def sequences(self, rows: list[LabeledRow]) -> list[list[int]]:
        """The indices of the rows that share each sequence."""
        return [[index] for index in range(len(rows))]

    def divergence(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return formulas.divergence(self.config.loss, ours, theirs)

    def terms(self, rows: list[LabeledRow]) -> dict[str, Tensor]:
        if self._several:
            taught = {name: [row for row in rows if row["teacher_id"] == name] for name in self._several}
            return _over_teachers({name: self._several[name].terms(own) for name, own in taught.items() if own})
        logit_layers = self.config.loss.layers
        tapped = [*self.pairs, *([logit_layers] if logit_layers else [])]
        sizes = (len(self.own.student.units), len(self.own.teacher.units)) if self.own else (TOKENS, TOKENS)
        ours = _outputs(self.student, [pair[0] for pair in tapped], rows, sizes[0])
        their_rows = [row.get("teacher", row) for row in rows]
        theirs = _outputs(self.teacher, [pair[1] for pair in tapped], their_rows, sizes[1])
        labels = torch.tensor(loss_tokens(*rows))

        hidden = torch.zeros((), dtype=torch.float64)
        projections = itertools.cycle(self._projections.values())
        for student, teacher, *kind in self.pairs:
            state = (
                (ours[student].to(self.dtype) @ next(projections).T).double() if self._projections else ours[student]
            )
            hidden = hidden + formulas.distance("".join(kind), state, theirs[teacher]).mean() / len(self.pairs)
        student, teacher = logit_layers or ("logits", "logits")
        terms = {"kd_hidden": hidden, "lm": cross_entropy(ours["logits"], labels), "tokens": torch.tensor(len(labels))}
        if self.own and self.own.is_across:
            return terms | self.own.terms(self.config.loss, ours["logits"], theirs["logits"], rows)
        return terms | {
            "kd_logits": self.divergence(ours[student], theirs[teacher]).mean(),
            "kl": formulas.divergence(LossConfig(), ours["logits"], theirs["logits"]).mean(),
            "teacher_lm": cross_entropy(theirs["logits"], labels),
            "top1_agreement": (ours["logits"].argmax(-1) == theirs["logits"].argmax(-1)).double().mean(),
        }

    @torch.no_grad()
    def validate(self, rows: list[LabeledRow]) -> dict[str, float]:
        """What the first validation must log."""
        self._hold()
        terms = self.terms(rows)
        return {f"val_{name}": term.item() for name, term in terms.items() if self.pairs or name != "kd_hidden"}

    def train(self, given: list[LabeledRow], answer: Callable[[Any, int], list[LabeledRow]]) -> list[dict[str, float]]:
        """Each step takes all the rows, or if on-policy `answer(student, step)`. Returns what each step must log."""
        optim, weights = self.config.optim, list(dict.fromkeys(self.trained.values()))
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, lr=optim.lr, betas=(optim.beta1, optim.beta2), eps=optim.eps)
        metrics: list[dict[str, float]] = []
        previous: dict[bool, dict[str, float]] = {}  # of each kind of step
        steps = self.config.trainer.max_steps or 0
        for step in range(1, steps + 1):
            effective = self._hold()
            on_policy, rows, balancer = self.config.on_policy.includes(step), given, self.config.balancer
            if on_policy:
                rows = answer(self.student, step)
                balancer = BalancerConfig() if balancer.name == "matched" else balancer.model_copy(update={"alpha": 1})
            terms = self.terms(rows)
            values = {name: term.item() for name, term in terms.items()} | (_answer_metrics(rows) if on_policy else {})
            loss = formulas.total(balancer, terms, previous.get(on_policy, values))
            previous[on_policy] = values
            loss.backward()
            if hasattr(self.student.config, "num_experts_per_tok"):
                router = _router_loss(self.student, rows, self.sequences(rows))
                factor = self.config.student.router_loss_weight
                ((0.01 if factor is None else factor) * self.student.config.num_hidden_layers * router).backward()
                values["router"] = router.item()
            for name, held in self._held.items():
                if held.grad is not None and effective[name].requires_grad:
                    effective[name].backward(held.grad.double())
            norm = torch.nn.utils.clip_grad_norm_(weights, optim.clip_grad or torch.inf)
            for group in optimizer.param_groups:
                group["lr"] = optim.rate(step, steps)
            optimizer.step()
            optimizer.zero_grad()
            values |= {"loss": loss.item(), "grad_norm": norm.item()}
            metrics.append({name: values[name] for name in values if _is_logged(name, balancer)})
        return metrics

    def _hold(self) -> dict[str, Tensor]:
        """Gives the model a copy of each effective weight, in its type, and returns the originals."""
        effective = {name: self.effective(name) for name in self._held}
        for name, held in self._held.items():
            held.data, held.grad = effective[name].detach().to(held.dtype, copy=True), None
        return effective


def _answer_metrics(rows: list[LabeledRow]) -> dict[str, float]:
    truncated = sum(row["truncated"] for row in rows)
    return {"answer_length": len(loss_tokens(*rows)) / len(rows), "truncated_share": truncated / len(rows)}


def _over_teachers(by_name: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    """One mean over all the tokens, and each teacher's own terms."""
    parts = list(by_name.values())
    tokens = torch.stack([each["tokens"] for each in parts]).double()
    compared = torch.stack([each["tokens"] * each.get("aligned_share", tokens.new_ones(())) for each in parts])
    weights = {"kl": compared, "top1_agreement": compared} | dict.fromkeys(
        ("kd_logits", "kd_hidden", "lm", "teacher_lm"), tokens
    )
    terms = {"tokens": tokens.sum()} | {
        name: torch.stack([each[name] for each in parts]) @ weight / weight.sum()
        for name, weight in weights.items()
        if all(name in each for each in parts)
    }
    terms |= {"aligned_share": compared.sum() / tokens.sum()} if any("aligned_share" in each for each in parts) else {}
    own = {f"{term}/{name}": value for name, each in by_name.items() for term, value in each.items()}
    return terms | {name: value for name, value in own.items() if "kd_hidden" not in name}


def round_to_fp8(teacher: Any, keys: TeacherConfig) -> None:
    """Each block by itself, with its largest entry at 448. Megatron keeps apart the gate that `transformers` fuses."""
    size = 128 if "blockwise" in str(keys.real_quant_cfg) else 2**20
    in_megatron = keys.backend != "transformers"
    for name, weight in teacher.named_parameters():
        if not re.search(r"\.\d+\..*(_proj(_with_mqa)?|\.w\d|\.c_attn|\.c_fc)(\.weight)?$", name):
            continue
        matrices = list(weight.view(-1, *weight.shape[-2:]))
        if in_megatron and "gate_up" in name:
            matrices = [half for matrix in matrices for half in matrix.chunk(2)]
        elif in_megatron and "mixer.in_proj" in name:
            inner, state = teacher.config.expand * weight.size(1), teacher.config.n_groups * teacher.config.state_size
            matrices = weight.split([inner, inner, state, state, teacher.config.num_heads])
        for block in (block for matrix in matrices for rows in matrix.split(size) for block in rows.split(size, 1)):
            scale = block.abs().max().float() * (1 / 448)
            block.copy_((block.float() / scale).to(torch.float8_e4m3fn).double() * scale)


def _is_logged(name: str, balancer: BalancerConfig) -> bool:
    """In a training step."""
    names = {"kl", "tokens", "teacher_lm", "top1_agreement", "bits_per_byte", "teacher_bits_per_byte"}
    names |= {"kd_logits", "kd_hidden", "aligned_share"} if balancer.alpha == 0 else set()
    names |= {"lm"} if balancer.alpha in (None, 1) and balancer.name != "matched" else set()
    return name.partition("/")[0] not in names
