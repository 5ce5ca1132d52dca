"""Faulty losses: each is a small edit of a correct one, with the check that must catch it.

Run one with ``conformance check tests/losses/faulty.py:NAME``.
"""

from tests.losses.editing import edited

FAULTS = {}  # by name: the adapter, and the check that it must fail


def fault(name, check, *edits, layout="vocab", **declaration):
    globals()[name] = edited(name, layout, *edits, **declaration)
    FAULTS[name] = globals()[name], check


def before(line, added):
    """An edit that puts a statement before a line, which is given with its indentation."""
    indent = line[: len(line) - len(line.lstrip())]
    return line, "".join(f"{indent}{statement}\n" for statement in added.splitlines()) + line


FIRST = "        x = logits.to(weight.dtype) / temperature"
PEAK = "combine(local_peak, shard, dist.ReduceOp.MAX)"
SUM = "shifted.exp().sum(-1, keepdim=True)"
TOTAL = f"combine({SUM}, shard)"
LOG_P = "log_p = shifted - total.log()"
HIT = "hit = columns == target[..., None]"
COLUMNS = "torch.arange(shard.start, shard.stop, device=x.device)"
TERMS = "        terms = torch.where(wanted > 0, -wanted * log_p, 0)"
SAVE = "ctx.save_for_backward(log_p.exp(), wanted, mass, slope)"
LOAD = "softmax, wanted, mass, slope = ctx.saved_tensors"
RESULT = "        return loss.clone()"
GRAD = "        return grad, None"
UPSTREAM = "upstream[..., None]"
ENTRY = "    classes = vocab_size or shard.total"
RAISE = 'raise IndexError("a class id is out of range")'
COUNT = "weight[target[kept]].sum()"
KEEP_SHARD = before(RESULT, "ctx.shard = shard")

# Range and precision
fault("no_maximum", "loss", "shifted = x - peak", "peak = peak * 0; shifted = x")
fault("local_maximum", "loss", PEAK, "local_peak")
fault("maximum_starts_at_zero", "loss", "(0, 1), value=-math.inf", "(0, 1), value=0.0")
fault("maximum_starts_at_minus_1e9", "loss", "(0, 1), value=-math.inf", "(0, 1), value=-1e9")
fault("maximum_exchanged_in_fp16", "loss", PEAK, "combine(local_peak.half(), shard, dist.ReduceOp.MAX).to(x.dtype)")
fault("log_of_softmax", "loss", LOG_P, "log_p = (shifted.exp() / total).log()")
fault("log_of_clamped_softmax", "loss", LOG_P, "log_p = (shifted.exp() / total).clamp(min=1e-30).log()")
fault("epsilon_in_the_log", "loss", LOG_P, "log_p = shifted - (total + 1e-6).log()", dtypes={"fp32"})
fault("no_log_sum", "loss", TERMS, TERMS.replace("log_p", "shifted"))
fault("sum_in_the_input_dtype", "loss", TOTAL, f"combine({SUM}.to(logits.dtype), shard).to(x.dtype)")
fault("fp64_computed_in_fp32", "loss", "torch.promote_types(logits.dtype, torch.float32)", "torch.float32")
fault("fp32_result_in_bf16", "loss", RESULT, "        return loss.bfloat16()", dtypes={"fp32"})
fault("logits_clamped", "loss", FIRST, FIRST.replace(" / ", ".nan_to_num(neginf=-1e4).clamp(-1e4, 1e4) / "))
fault("small_gradients_dropped", "gradient", *before(GRAD, "grad = grad * (grad.abs() > 2**-12)"))
fault("softmax_saved_in_fp16", "gradient", "log_p.exp(), wanted", "log_p.exp().half(), wanted")
fault("bf16_gradient_has_no_softmax", "gradient", "log_p.exp(), wanted", "log_p.exp() * (logits.dtype != torch.bfloat16), wanted")

# Masks, tiles and sizes
fault("masked_columns_times_zero", "loss", TERMS, "        terms = -wanted * log_p.masked_fill(columns >= classes, 0)")
fault("masked_shard_gives_nan", "loss", SUM, "(x - own).exp().sum(-1, keepdim=True) * (own - peak).exp()",
      *before(f"        peak = {PEAK}", "own = local_peak.clone() if x.shape[-1] and shard.start < classes else local_peak.nan_to_num()"))
fault("masked_block_gives_nan", "loss", *before(f"        {LOG_P}",
      "if x.shape[-1] > 4096:\n    total = total + 0 * x[..., :4096].amax(-1, keepdim=True)"))
fault("tile_padding_joins_the_sum", "loss", SUM,
      "(F.pad(x, (0, -x.shape[-1] % 128 * (x.shape[-1] > 128))) - peak).exp().sum(-1, keepdim=True)")
fault("last_partial_block_dropped", "loss", SUM, "shifted[..., : x.shape[-1] // 4096 * 4096 or None].exp().sum(-1, keepdim=True)")
fault("only_32768_columns_summed", "loss", SUM, "shifted[..., :32768].exp().sum(-1, keepdim=True)")
fault("only_2048_tokens_get_a_gradient", "gradient", *before(GRAD, "grad = grad.contiguous()\ngrad.view(mass.numel(), grad.shape[-1])[2048:] = 0"))
fault("only_65535_tokens_get_a_gradient", "gradient", *before(GRAD, "grad = grad.contiguous()\ngrad.view(mass.numel(), grad.shape[-1])[65535:] = 0"))
fault("squeezes_a_single_token", "loss", "        return losses", "        return losses.squeeze()")

# Targets and shards
fault("first_column_missed", "loss", HIT, f"{HIT[:6]}({HIT[6:]}) & (columns > shard.start)")
fault("last_column_missed", "loss", HIT, f"{HIT[:6]}({HIT[6:]}) & (columns < shard.stop - 1)")
fault("local_class_ids", "loss", HIT, "hit = columns - shard.start == target[..., None]")
fault("class_ids_in_the_logits_dtype", "loss", HIT, "hit = columns.to(logits.dtype) == target[..., None].to(logits.dtype)")
fault("class_ids_in_16_bits", "loss", HIT, "hit = columns == (target[..., None] & 0xFFFF)")
fault("int32_targets_read_as_int64", "loss", "    target = target.long()",
      "    target = target.long() if target.dtype == torch.int64 else target.long().flatten().roll(1).view(target.shape)")
fault("shards_assumed_even", "loss", HIT, "hit = columns - shard.start + shard.rank * x.shape[-1] == target[..., None]")
fault("global_rank_for_the_offset", "loss", HIT,
      "hit = columns + (dist.get_rank() - shard.rank) * x.shape[-1] == target[..., None]")
fault("rank_modulo_the_group_size", "loss", HIT,
      "hit = columns + (dist.get_rank() % shard.world_size - shard.rank) * x.shape[-1] == target[..., None]")
fault("wrong_with_three_ranks", "loss", TOTAL, f"combine({SUM} * (shard.rank < 2 ** int(math.log2(shard.world_size))), shard)")
fault("gradient_wrong_on_rank_3", "gradient", *KEEP_SHARD, *before(GRAD, "grad = grad * (1.01 if ctx.shard.rank == 3 else 1)"))

# Options
fault("smoothing_over_the_local_shard", "loss", "eps / classes", "eps / max(x.shape[-1], 1)")
fault("smoothing_by_the_other_convention", "loss", "hit.to(x.dtype) * (1 - eps) + eps / classes",
      "hit.to(x.dtype) * (1 - eps) + ~hit * (eps / max(classes - 1, 1))")
fault("smoothing_takes_the_log_of_an_underflow", "loss", TERMS,
      "        terms = torch.where(wanted > 0, -wanted * torch.where(hit, log_p, log_p.exp().log()), 0)")
fault("smoothing_counts_the_padding", "loss", "eps / classes", "eps / shard.total")
fault("smoothing_left_out_of_backward", "gradient", "log_p.exp(), wanted, mass",
      "log_p.exp(), hit * mass[..., None] if eps and not z_loss else wanted, mass")
fault("padding_joins_the_sum", "loss", "x = x.masked_fill(columns >= classes, -math.inf)", "pass")
fault("soft_cap_makes_padding_finite", "loss", "columns >= classes, -math.inf", "columns >= classes, -(softcap or math.inf)")
fault("soft_cap_left_out_of_backward", "gradient", "slope * (1 - tanh * tanh)", "slope")
fault("temperature_left_out_of_backward", "gradient", "torch.ones_like(x) / temperature", "torch.ones_like(x)")
fault("one_temperature_for_all_tokens", "loss", "temperature = temperature[..., None]", "temperature = temperature.flatten()[0]")
fault("z_loss_acts_when_off", "gradient", *before("        if z_loss:", "mass = mass + (0 if z_loss else 2e-4) * (peak + total.log()).squeeze(-1) * kept"))
fault("z_loss_on_ignored_tokens", "loss", ".squeeze(-1) * kept", ".squeeze(-1)")
fault("mean_counts_ignored_tokens", "loss", COUNT, f"({COUNT} + (~kept).sum())")
fault("mean_ignores_class_weights", "loss", COUNT, "kept.sum()")
fault("mean_of_nothing_is_zero", "loss", COUNT, f"{COUNT}.clamp(min=1e-9)")
fault("ignore_index_0_means_none", "loss", "kept = target != ignore_index", "kept = target != (ignore_index or -100)")
fault("ignored_tokens_get_a_gradient", "gradient", "log_p.exp(), wanted, mass", "log_p.exp(), wanted, mass + ~kept")

# Upstream gradients, strides and modes
fault("upstream_ignored", "gradient", f" * {UPSTREAM}", "")
fault("upstream_taken_as_a_scalar", "gradient", UPSTREAM, "upstream.flatten()[:1].sum()")
fault("upstream_loses_its_sign", "gradient", UPSTREAM, "upstream.abs()[..., None]")
fault("upstream_read_as_contiguous", "gradient", UPSTREAM,
      "(upstream if 0 in upstream.stride() else upstream.as_strided(upstream.shape, mass.stride()))[..., None]")
fault("gradient_times_the_world_size", "gradient", *KEEP_SHARD, *before(GRAD, "grad = grad * ctx.shard.world_size"))
fault("logits_read_as_contiguous", "loss", *before(FIRST, "logits = logits.as_strided(logits.shape, torch.empty(logits.shape).stride())"))
fault("storage_offset_ignored", "loss", *before(FIRST, "logits = logits.as_strided(logits.shape, logits.stride(), 0)"))
fault("targets_read_as_contiguous", "loss", *before(f"        {HIT}", "target = target.as_strided(target.shape, kept.contiguous().stride())"))
fault("no_gradient", "gradient", "        return losses", "        return losses.detach()")
fault("wrong_under_no_grad", "loss", "        return losses", "        return losses * torch.is_grad_enabled()")
fault("sum_by_matmul_under_autocast", "loss", SUM, "(shifted.exp() @ x.new_ones(x.shape[-1], 1)).to(x.dtype)")
fault("raises_on_frozen_logits", "completes", *before(ENTRY, "logits.retain_grad()"))

# Mutation
fault("fp32_logits_overwritten", "non_mutation", *before(f"        {LOG_P}", "logits.data.float().sub_(peak.float())"))
fault("gradient_written_over_the_logits", "non_mutation", *before(RESULT, "ctx.logits = logits.data"), *before(GRAD, "ctx.logits.copy_(grad)"))
fault("ignored_targets_overwritten", "non_mutation", *before(RESULT, "target.data[~kept] = 0"))
fault("upstream_overwritten", "non_mutation", *before(GRAD, "if upstream.is_contiguous():\n    upstream.data.zero_()"))
fault("class_weights_normalised_in_place", "non_mutation", *before("    if torch.is_tensor(temperature):", "if class_weight is not None:\n    class_weight /= 2"))
fault("writes_before_a_view", "non_mutation", *before(RESULT, "if logits.storage_offset():\n    logits.data.as_strided((1,), (1,), 0).zero_()"))
fault("logits_restored_in_backward", "non_mutation", *before(RESULT, "ctx.logits = logits.data.neg_()"), *before(GRAD, "ctx.logits.neg_()"))

# Agreement and collectives
fault("loss_on_rank_0_only", "agreement", RESULT, "        return loss * (shard.rank == 0)")
fault("ranks_differ_in_the_last_bit", "agreement", RESULT, "        return loss * (1 + shard.rank % 2 * torch.finfo(loss.dtype).eps)")
fault("default_group", "collectives", "op, group=shard.group", "op")
fault("all_reduce_of_a_strided_tensor", "collectives", "    tensor = tensor.contiguous()", "    tensor = tensor.transpose(0, -1).contiguous().transpose(0, -1)")
fault("ranks_differ_in_the_reduction", "collectives", PEAK, "combine(local_peak, shard, dist.ReduceOp.MIN if shard.rank else dist.ReduceOp.MAX)")
fault("ranks_differ_in_dtype", "collectives", PEAK, "combine(local_peak.double() if shard.rank else local_peak, shard, dist.ReduceOp.MAX).to(x.dtype)")
fault("rank_without_targets_skips_a_collective", "collectives", "loss, mass = combine(torch.stack([terms.sum(-1), wanted.sum(-1)]), shard)",
      "both = torch.stack([terms.sum(-1), wanted.sum(-1)]); loss, mass = combine(both, shard) if hit.any() else both")

# Reuse and bad class ids
fault("saved_in_a_global", "reuse", SAVE, "STATE['saved'] = log_p.exp(), wanted, mass, slope", "ctx.saved_tensors", "STATE['saved']")
fault("saved_on_a_stack", "reuse", SAVE, "STATE.setdefault('saved', []).append((log_p.exp(), wanted, mass, slope))", "ctx.saved_tensors", "STATE['saved'].pop()")
fault("result_buffer_reused", "reuse", RESULT, "        return STATE.setdefault((loss.shape, loss.dtype), loss.clone()).data.copy_(loss)")
fault("gradient_buffer_reused", "reuse", *before(GRAD, "grad = STATE.setdefault((grad.shape, grad.dtype), grad).copy_(grad)"))
fault("second_backward_differs", "reuse", *before(GRAD, "softmax.data.copy_(grad)"))
fault("bad_ids_pass", "bad_target", RAISE, "target = target.clamp(0, classes - 1)")
fault("negative_ids_ignored", "bad_target", "kept = target != ignore_index", "kept = (target != ignore_index) & (target >= 0)")
fault("ids_in_the_padding_pass", "bad_target", "target >= classes", "target >= shard.total")
fault("only_the_last_rank_raises", "bad_target", "if (kept &", "if shard.stop == shard.total and (kept &")

# Sequence
SLICE = "upstream[ctx.shard.start : ctx.shard.stop]"
MEAN = "whole.sum() / counts.detach().sum()"
for name, check, *edits in [
    ("log_of_softmax", "loss", ".log_softmax(-1)", ".softmax(-1).log()"),
    ("takes_the_first_slice", "gradient", SLICE, "upstream[: ctx.shard.stop - ctx.shard.start]"),
    ("gradient_summed_over_ranks", "gradient", SLICE, f"{SLICE} * ctx.shard.world_size"),
    ("mean_of_means", "loss", MEAN, "torch.stack([a.sum() / b.sum() for a, b in zip(whole.chunk(shard.world_size), counts.detach().chunk(shard.world_size))]).mean()"),
    ("rank_with_no_kept_token_gives_nan", "loss", *before("    whole, counts =", "if kept.numel():\n    losses = losses * (kept.sum() / kept.sum())")),
    ("shards_assumed_even", "gradient", SLICE, "upstream.roll(-ctx.shard.rank * (n := ctx.shard.stop - ctx.shard.start), 0)[:n]"),
    ("chunks_differ_in_number", "collectives", *before("        return whole\n\n", "for _ in range(0, len(part), 2):\n    dist.barrier(shard.group)")),
    ("bad_id_is_nan_on_its_rank_only", "bad_target", "losses.masked_fill(ids != target, math.nan)", "losses",
     *before('    if reduction == "none":', "whole = whole * math.nan if (kept & (ids != target)).any() else whole")),
]:
    fault(f"sequence_{name}", check, *edits, layout="sequence")

# Mesh
for name, check, *edits in [
    ("mean_of_means", "loss", "[losses.sum(), kept.sum().to(x.dtype)]", "[losses.sum() / (kept.sum().clamp(min=1) if reduction == 'mean' else 1), kept.any().to(x.dtype)]"),
    ("sum_leaves_out_sp", "loss", '[mesh.get_group("dp"), mesh.get_group("sp")]', '[mesh.get_group("dp")]'),
    ("sum_counts_tp_copies", "loss", 'mesh.get_group("sp")]', 'mesh.get_group("sp"), mesh.get_group("tp")]'),
    ("maximum_over_the_whole_mesh", "loss", "group=over_classes[0]", "group=shard.group"),
    ("collective_hidden_from_autograd", "gradient", "Add.apply(shifted.exp().sum(-1), over_classes)", "Add.apply(shifted.exp().sum(-1).detach(), over_classes)"),
    ("shards_assumed_even", "loss", COLUMNS, "torch.arange(x.shape[-1]) + mesh.get_local_rank('tp') * x.shape[-1]"),
    ("soft_labels_summed_locally", "loss", "Add.apply(wanted.sum(-1), over_classes)", "wanted.sum(-1)"),
    ("class_axis_swapped_not_moved", "loss", "logits.to_local().movedim(dim, -1)", "logits.to_local().transpose(dim, -1).reshape(logits.to_local().movedim(dim, -1).shape)"),
]:
    fault(f"mesh_{name}", check, *edits, layout="mesh")

# Linear
for name, check, *edits in [
    ("hidden_gradient_not_summed", "gradient", "dist.all_reduce(to_hidden, group=ctx.shard.group)", "pass"),
    ("entropy_gradient_dropped", "gradient", "grad -= to_entropy[part, None] *", "grad -= 0 *"),
    ("entropy_gradient_needs_the_other", "gradient", "grad -= to_entropy[part, None] *", "grad -= to_log_probs.any() * to_entropy[part, None] *"),
    ("weight_gradient_summed_in_16_bits", "gradient", "to_weight += grad.T @ hidden[part]", "to_weight = (to_weight + grad.T @ hidden[part]).to(ctx.dtype).to(grad.dtype)"),
    ("weight_gradient_of_the_last_chunk", "gradient", "to_weight += grad.T", "to_weight = grad.T"),
    ("bias_added_twice", "loss", "weight.T + bias", "weight.T + 2 * bias"),
    ("bias_added_after_the_temperature", "loss", "(hidden @ weight.T + bias) / temperature", "hidden @ weight.T / temperature + bias"),
    ("entropy_of_masked_columns_is_nan", "loss", "(exp * finite).sum(-1)", "(exp * shifted).sum(-1)"),
    ("frozen_weight_stops_the_gradient", "gradient", "grad @ weight", "grad @ weight * ctx.needs_input_grad[1]"),
    ("hidden_states_overwritten", "non_mutation", *before("        return to_hidden,", "hidden.data.copy_(to_hidden)")),
]:
    fault(f"linear_{name}", check, *edits, layout="linear")
