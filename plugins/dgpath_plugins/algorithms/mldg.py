import torch
from torch import Tensor

from dgpath import Batch, LogUniform, StepAlgorithm, option, shifted_weights

from ._uneven import EVERY_TASK, draw_meta_split


class MLDG(StepAlgorithm):
    """Meta-learning domain generalization (Li et al. 2018): a step on some sites should also help another.

    https://arxiv.org/abs/1710.03463
    """

    name = "mldg"
    min_sites = 2
    tasks = EVERY_TASK
    takes_uneven_sites = True

    inner_lr: float = option(0.01, "Rate α of the trial step", search=LogUniform(1e-3, 0.1), gt=0)
    clip_norm: float = option(2.0, "Largest L2 norm of each tensor's gradient in the trial step", gt=0)
    beta: float = option(1.0, "Weight β of the meta-test loss", search=LogUniform(0.1, 10), ge=0)
    second_order: bool = option(False, "Differentiate through the trial step")

    def update(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        split = draw_meta_split(batch)
        inner, weights = batch.of_sites(split.train), self.network.trainable()
        output = self.network(inner.inputs, track_statistics=False, twice_differentiable=self.second_order)
        train_loss = split.train_factor * inner.loss(output.logits)
        gradients = torch.autograd.grad(
            train_loss, weights, create_graph=self.second_order, materialize_grads=True
        )
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        rates = (self.inner_lr / (norms / self.clip_norm).clamp_min(1)).unbind()

        outer = batch.of_sites([split.test])

        def meta_loss(logits: Tensor) -> Tensor:
            # The whole batch passes, so that BatchNorm sees every site; only the meta-test site is scored.
            return self.beta * split.test_factor * outer.loss(batch.split(logits)[split.test])

        if self.second_order:
            adapted = [w - rate * g for w, rate, g in zip(weights, rates, gradients, strict=True)]
            test_loss = meta_loss(self.network.at(adapted, batch.inputs).logits)
            (train_loss + test_loss).backward()
        else:
            with shifted_weights(weights, gradients, rates):
                test_loss = meta_loss(self.network(batch.inputs).logits)
                test_loss.backward()
            torch.autograd.backward(weights, gradients)  # Adds them to .grad, laid out as fused Adam needs.
        self.optimizer.step()
        return train_loss + test_loss
