"""Every case id of edition 1: family | dtypes at quick | at standard | at full | ranks. Never accept a change here."""

from expecttest import assert_expected_inline

from tests.released import tables


def test_the_vocab_ids_stay():
    assert_expected_inline(
        tables.ids("vocab"),
        """\
all_negative               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
autocast                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_2_32            |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_at_the_end      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_in_padding      | fp32                | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_mean            |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_minus_100       |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_negative        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bias                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
broadcast_upstream         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_major                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_ignored       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_mean          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_smoothing     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
classic                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
distant_maxima             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_peak                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_targets               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
empty_first                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
empty_last                 | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
entropy_alone              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
every_option               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
first_rank_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat_tail                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
frozen                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all_sum            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_0            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_7            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_half               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_mean               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_past_the_end       |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_sum                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
int32_targets              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
last_rank_targets          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
log_probs_alone            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_1d                  |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_2d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_4d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
losing_targets             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
loss_scale                 | fp16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
lowest_columns             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens_mean           | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_blocks              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_columns             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard_far_down      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mean                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_00                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_01                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_02                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_03                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_04                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_05                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_06                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_07                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_08                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_09                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_10                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_11                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_12                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_13                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_14                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_15                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_16                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_17                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_18                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_19                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_20                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_21                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_22                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_23                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_24                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_25                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_26                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_27                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_28                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_29                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_30                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_31                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_32                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_33                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_34                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_35                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_36                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_37                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_38                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_39                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_40                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_41                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_42                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_43                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_grad                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_tokens                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_down                | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_up                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_class_per_rank         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
options_off                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_far_down            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_shard               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
padded_smoothing           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_softcap             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
past_2_31                  |                     |                     | bf16                | w1 w2 w3 w4 w8
per_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
reuse                      | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
reuse_options              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
rising                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
row_broadcast_upstream     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_1000                 | bf16 fp16 fp32      | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_30                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_max                  | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
shifted                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sliced                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_1000             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_heavy            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_ignored          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_underflow        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap_far_down           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
square                     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped                    |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sum                        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature_hot            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ties                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tiny_upstream              |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
token_temperature          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tokens_66000               |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed                 | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_upstream        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
unaligned                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
uneven                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
uneven_options             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
unit_scale                 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat          |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat_tail     |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_151936_masked        |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_262144               |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000                |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000_smoothing      |                     | fp16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257                |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_padded         |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_uneven         |                     | fp32                | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
width_1023                 | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_127                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_129                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_4097                 | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_64                   |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
winning_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss_ignored             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
""",
    )


def test_the_sequence_ids_stay():
    assert_expected_inline(
        tables.ids("sequence"),
        """\
all_negative               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
autocast                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_2_32            |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_at_the_end      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_in_padding      | fp32                | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_mean            |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_minus_100       |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_negative        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
broadcast_upstream         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_major                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_ignored       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_mean          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_smoothing     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
classic                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
distant_maxima             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_peak                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_targets               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
empty_first                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
empty_last                 | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
every_option               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
first_rank_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat_tail                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
frozen                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all_sum            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_0            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_7            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_half               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_mean               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_past_the_end       |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_sum                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
int32_targets              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
last_rank_targets          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_2d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_4d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
losing_targets             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
loss_scale                 | fp16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
lowest_columns             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens_mean           | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_blocks              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_columns             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard_far_down      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mean                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_00                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_01                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_02                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_03                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_04                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_05                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_06                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_07                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_08                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_09                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_10                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_11                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_12                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_13                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_14                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_15                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_16                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_17                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_18                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_19                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_20                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_21                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_22                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_23                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_24                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_25                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_26                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_27                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_28                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_29                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_30                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_31                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_32                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_33                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_34                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_35                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_36                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_37                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_38                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_39                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_40                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_41                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_42                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_43                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_grad                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_tokens                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_down                | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_up                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_class_per_rank         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
options_off                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_far_down            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_shard               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
padded_smoothing           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_softcap             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
per_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
reuse                      | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
reuse_options              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
rising                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
row_broadcast_upstream     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_1000                 | bf16 fp16 fp32      | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_30                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_max                  | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
shifted                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sliced                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_1000             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_heavy            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_ignored          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_underflow        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap_far_down           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
square                     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped                    |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sum                        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature_hot            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ties                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tiny_upstream              |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
token_temperature          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tokens_66000               |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed                 | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_upstream        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
unaligned                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
uneven                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
uneven_options             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
unit_scale                 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat          |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat_tail     |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_151936_masked        |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_262144               |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000                |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000_smoothing      |                     | fp16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257                |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_padded         |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_uneven         |                     | fp32                | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
width_1023                 | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_127                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_129                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_4097                 | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_64                   |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
winning_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss_ignored             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
""",
    )


def test_the_linear_ids_stay():
    assert_expected_inline(
        tables.ids("linear"),
        """\
accumulation               | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
all_negative               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
autocast                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_2_32            |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_at_the_end      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_in_padding      | fp32                | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_mean            |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_minus_100       |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_negative        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bias                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
broadcast_upstream         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_major                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_ignored       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_mean          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_smoothing     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
classic                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
distant_maxima             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_peak                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_targets               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
empty_first                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
empty_last                 | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
entropy_alone              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
every_option               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
first_rank_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat_tail                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
frozen                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
frozen_hidden              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
frozen_weight              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all_sum            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_0            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_7            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_half               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_mean               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_past_the_end       |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_sum                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
int32_targets              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
last_rank_targets          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
log_probs_alone            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_1d                  |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_2d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_4d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
long_accumulation          | bf16                | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
losing_targets             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
loss_scale                 | fp16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens_mean           | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_blocks              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_columns             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard_far_down      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mean                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_00                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_01                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_02                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_03                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_04                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_05                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_06                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_07                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_08                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_09                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_10                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_11                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_12                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_13                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_14                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_15                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_16                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_17                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_18                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_19                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_20                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_21                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_22                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_23                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_24                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_25                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_26                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_27                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_28                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_29                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_30                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_31                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_32                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_33                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_34                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_35                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_36                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_37                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_38                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_39                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_40                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_41                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_42                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_43                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_grad                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_tokens                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_down                | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_up                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_class_per_rank         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
options_off                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_far_down            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_shard               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
padded_smoothing           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_softcap             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
per_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
reuse                      | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
reuse_options              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
rising                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
row_broadcast_upstream     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_1000                 | bf16 fp16 fp32      | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_30                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_max                  | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
shifted                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sliced                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_1000             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_heavy            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_ignored          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_underflow        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap_far_down           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
square                     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped                    |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sum                        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature_hot            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ties                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tiny_upstream              |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
token_temperature          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tokens_66000               |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed                 | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_upstream        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
unaligned                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
uneven                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
uneven_options             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
unit_scale                 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat          |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat_tail     |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_151936_masked        |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_262144               |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000                |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000_smoothing      |                     | fp16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257                |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_padded         |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_uneven         |                     | fp32                | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
width_1023                 | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_127                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_129                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_4097                 | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_64                   |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
winning_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss_ignored             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
""",
    )


def test_the_mesh_ids_stay():
    assert_expected_inline(
        tables.ids("mesh"),
        """\
all_negative               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
autocast                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_2_32            |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_at_the_end      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_in_padding      | fp32                | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_mean            |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_minus_100       |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
bad_target_negative        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
broadcast_upstream         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_major                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_ignored       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_mean          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
class_weight_smoothing     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
classes_first              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
classes_second             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
classic                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
distant_maxima             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
dp1_sp1_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1
dp1_sp1_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1
dp1_sp1_tp2                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2
dp1_sp1_tp2_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2
dp1_sp1_tp3                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w3
dp1_sp1_tp3_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w3
dp1_sp1_tp4                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp1_sp1_tp4_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp1_sp1_tp8                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp1_tp8_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp2_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2
dp1_sp2_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2
dp1_sp2_tp2                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp1_sp2_tp2_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp1_sp2_tp4                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp2_tp4_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp3_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w3
dp1_sp3_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w3
dp1_sp4_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp1_sp4_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp1_sp4_tp2                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp4_tp2_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp8_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp1_sp8_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp2_sp1_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2
dp2_sp1_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2
dp2_sp1_tp2                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp2_sp1_tp2_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp2_sp1_tp4                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp2_sp1_tp4_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp2_sp2_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp2_sp2_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp2_sp2_tp2                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp2_sp2_tp2_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp2_sp4_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp2_sp4_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp3_sp1_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w3
dp3_sp1_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w3
dp4_sp1_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp4_sp1_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w4
dp4_sp1_tp2                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp4_sp1_tp2_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp4_sp2_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp4_sp2_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp8_sp1_tp1                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
dp8_sp1_tp1_mean           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w8
edge_peak                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
edge_targets               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
empty_first                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
empty_last                 | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
every_option               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
first_rank_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
flat_tail                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
frozen                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_all_sum            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_0            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_class_7            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_half               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_mean               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_past_the_end       |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ignored_sum                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
int32_targets              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
last_rank_targets          |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_2d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
logits_4d                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
losing_targets             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
loss_scale                 | fp16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
lowest_columns             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
many_tokens_mean           | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_blocks              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_columns             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard               | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
masked_shard_far_down      | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mean                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_00                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_01                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_02                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_03                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_04                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_05                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_06                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_07                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_08                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_09                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_10                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_11                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_12                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_13                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_14                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_15                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_16                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_17                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_18                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_19                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_20                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_21                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_22                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_23                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_24                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_25                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_26                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_27                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_28                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_29                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_30                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_31                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_32                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_33                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_34                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_35                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_36                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_37                   |                     | fp64                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_38                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_39                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_40                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_41                   |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_42                   |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
mixed_43                   |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_grad                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
no_tokens                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_down                | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
offset_up                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_class_per_rank         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
one_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
options_off                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_far_down            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_shard               | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
padded_smoothing           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
padded_softcap             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
per_token                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w1of2 w1of3 w1of4 w1of8 w2 w2of4 w2of4s w2of8 w2of8s w3 w4 w4of8 w4of8s w8
reuse                      | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
reuse_options              | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
rising                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
row_broadcast_upstream     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_1000                 | bf16 fp16 fp32      | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_30                   | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
scale_max                  | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
shifted                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sliced                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing                  | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_1000             |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_heavy            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_ignored          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
smoothing_underflow        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
soft_labels                | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
soft_labels_1000           |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
soft_labels_options        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap                    | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
softcap_far_down           | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
square                     |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped                    |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
stepped_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
sum                        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature                | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
temperature_hot            |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
ties                       | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tiny_upstream              |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
token_temperature          | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
tokens_66000               |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed                 | bf16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_targets         | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
transposed_upstream        | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
unaligned                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
uneven                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
uneven_options             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
unit_scale                 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat          |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_128256_flat_tail     |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_151936_masked        |                     | fp32                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_262144               |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000                |                     | bf16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_32000_smoothing      |                     | fp16 fp32           | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257                |                     | fp16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_padded         |                     | bf16                | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
vocab_50257_uneven         |                     | fp32                | bf16 fp16 fp32 fp64 | w2 w3 w4 w8
width_1023                 | bf16                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_127                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_129                  | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_4097                 | fp16 fp32           | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
width_64                   |                     | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
winning_targets            | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss                     | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
z_loss_ignored             | fp32                | bf16 fp16 fp32 fp64 | bf16 fp16 fp32 fp64 | w1 w2 w3 w4 w8
""",
    )
