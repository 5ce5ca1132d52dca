"""The linear layout."""

from tests.corpus.losses.faulty.registry import fails
from tests.corpus.losses.reference.linear import Linear


@fails("gradient")
class linear_hidden_gradient_not_summed(Linear):
    def over_ranks(self, to_hidden):
        return to_hidden


@fails("gradient")
class linear_entropy_gradient_dropped(Linear):
    def backward(self, to_log_probs, grad_entropy, *saved):
        return super().backward(to_log_probs, 0 * grad_entropy, *saved)


@fails("gradient")
class linear_entropy_gradient_needs_the_other(Linear):
    def backward(self, to_log_probs, grad_entropy, *saved):
        return super().backward(to_log_probs, to_log_probs.any() * grad_entropy, *saved)


@fails("gradient")
class linear_weight_gradient_summed_in_16_bits(Linear):
    def accumulate(self, total, term):
        return (total + term).to(self.dtype).to(total.dtype)


@fails("gradient")
class linear_weight_gradient_of_the_last_chunk(Linear):
    def accumulate(self, total, term):
        return term


@fails("loss")
class linear_bias_added_twice(Linear):
    def scores(self, hidden, weight, bias, temperature):
        return super().scores(hidden, weight, 2 * bias, temperature)


@fails("loss")
class linear_bias_added_after_the_temperature(Linear):
    def scores(self, hidden, weight, bias, temperature):
        return hidden @ weight.T / temperature + bias


@fails("loss")
class linear_entropy_of_masked_columns_is_nan(Linear):
    def finite(self, shifted):
        return shifted


@fails("gradient")
class linear_frozen_weight_stops_the_gradient(Linear):
    def forward(self, hidden, weight, bias):
        self.trains = weight.requires_grad
        return super().forward(hidden, weight, bias)

    def over_ranks(self, to_hidden):
        return super().over_ranks(to_hidden) * self.trains


@fails("non_mutation")
class linear_hidden_states_overwritten(Linear):
    def backward(self, to_log_probs, grad_entropy, hidden, *saved):
        gradients = super().backward(to_log_probs, grad_entropy, hidden, *saved)
        hidden.data.copy_(gradients[0])
        return gradients
