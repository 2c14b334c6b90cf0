"""The objective as the manual states it, on whole distributions. Meant for float64."""

import torch
from torch import Tensor

from nemo_kd.config.objective import BalancerConfig, LossConfig


def divergence(loss: LossConfig, student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """One value for each row of logits."""
    s, t = (torch.softmax(logits / loss.temperature, -1) for logits in (student_logits, teacher_logits))
    if loss.top_k or (loss.top_p or 1) < 1:
        likelier = t[:, None, :] > t[:, :, None]
        kept = likelier.sum(-1) < (loss.top_k or t.size(-1))
        if (loss.top_p or 1) < 1:
            kept &= (likelier * t[:, None, :]).sum(-1) < (loss.top_p or 1)
        s, t = (torch.cat([p * kept, (p * ~kept).sum(-1, keepdim=True)], -1) for p in (s, t))

    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p * (p.where(p > 0, 1).log() - q.where(p > 0, 1).log())).sum(-1)

    beta = loss.beta or (0.5 if loss.name == "jsd" else 0.1)
    mixture = beta * t + (1 - beta) * s
    formula = {
        "forward_kl": lambda: kl(t, s),
        "reverse_kl": lambda: kl(s, t),
        "jsd": lambda: beta * kl(t, mixture) + (1 - beta) * kl(s, mixture),
        "skew_kl": lambda: kl(t, mixture),
        "skew_reverse_kl": lambda: kl(s, beta * s + (1 - beta) * t),
        "tvd": lambda: (t - s).abs().sum(-1) / 2,
    }.get(loss.name)
    # One that has no formula here is held to its own terms, which still checks all that the head does with them.
    values = (
        formula() if formula else loss.build().divergence.terms(*(p.clamp(min=1e-300).log() for p in (t, s))).sum(-1)
    )
    return values * loss.temperature**2 if loss.scale_by_t2 else values


def distance(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    if kind == "mse":
        return ((student - teacher) ** 2).mean(-1)
    return 1 - (student * teacher).sum(-1) / (student.norm(dim=-1) * teacher.norm(dim=-1))


def total(balancer: BalancerConfig, terms: dict[str, Tensor], previous: dict[str, float]) -> Tensor:
    def ratio(numerator: float, denominator: float) -> float:
        return min(max(numerator / denominator, 1e-4), 1e4) if denominator else 1.0

    if balancer.name == "static":
        hidden_weight = 1.0 if balancer.hidden_weight is None else balancer.hidden_weight
    else:
        hidden_weight = ratio(previous["kd_logits"], previous["kd_hidden"])
    kd = terms["kd_logits"] + hidden_weight * terms["kd_hidden"]
    if balancer.name == "matched":
        scale = ratio(previous["lm"], previous["kd_logits"] + hidden_weight * previous["kd_hidden"])
        return terms["lm"] + (balancer.kd_loss_scale or 1) * scale * kd
    alpha = 1.0 if balancer.alpha is None else balancer.alpha
    return (1 - alpha) * terms["lm"] + alpha * kd
