"""A hash of the inputs of every case of edition 1. Never accept a change here."""

import pytest
from expecttest import assert_expected_inline

from tests.released import tables

pytestmark = pytest.mark.slow


def test_the_vocab_inputs_stay():
    assert_expected_inline(
        tables.hashes("vocab"),
        """\
all_negative               bf16 w1=a38600 w2=f0e9c1 w3=38a7cc w4=6a2b10 w8=034990
all_negative               fp16 w1=e16942 w2=28bbeb w3=752e19 w4=23bc57 w8=4bfbaa
all_negative               fp32 w1=260c71 w2=9701b7 w3=3528cd w4=49c263 w8=11ec74
all_negative               fp64 w1=5d2e35 w2=5a9b5a w3=920311 w4=9cb361 w8=b6ecce
autocast                   bf16 w1=e6d851 w2=b7dbfe w3=9b03d4 w4=981479 w8=962a6c
autocast                   fp16 w1=5631bd w2=8d04a7 w3=c43002 w4=bf163e w8=24d88e
autocast                   fp32 w1=b7a669 w2=46f9d2 w3=c6c1e4 w4=b10971 w8=6b605d
autocast                   fp64 w1=991636 w2=4554e6 w3=e21086 w4=23a4d8 w8=d339f9
bad_target_2_32            bf16 w1=27d63b w2=7beb31 w3=74b5f2 w4=c48396 w8=b2a4fb
bad_target_2_32            fp16 w1=0167e9 w2=f2721b w3=8bfa6d w4=0e7154 w8=8fea24
bad_target_2_32            fp32 w1=85e647 w2=d44d71 w3=660a9d w4=a756ac w8=ed239e
bad_target_2_32            fp64 w1=b7e19b w2=ab1651 w3=bace25 w4=c76ca7 w8=81eb05
bad_target_at_the_end      bf16 w1=ecea89 w2=11e78f w3=65399c w4=1f922e w8=e22128
bad_target_at_the_end      fp16 w1=2e8218 w2=106afd w3=bba7b6 w4=26ef81 w8=d356cc
bad_target_at_the_end      fp32 w1=01c1cc w2=f02618 w3=6c9805 w4=f2c8af w8=cc0348
bad_target_at_the_end      fp64 w1=00e04f w2=922d42 w3=7cfa86 w4=643e96 w8=9b229d
bad_target_in_padding      bf16 w1=82da42 w2=9e52b1 w3=4a59c0 w4=5e65a4 w8=4375b6
bad_target_in_padding      fp16 w1=2090b7 w2=a14d48 w3=5952f0 w4=74ac22 w8=4620a9
bad_target_in_padding      fp32 w1=363f8e w2=ade55a w3=f9f36d w4=e37f1d w8=683df7
bad_target_in_padding      fp64 w1=aa211c w2=2f0803 w3=ef4d95 w4=fb7b6c w8=fcf000
bad_target_mean            bf16 w1=a78dbc w2=5f0882 w3=8a8425 w4=e6a2b6 w8=526682
bad_target_mean            fp16 w1=fd20e4 w2=fd78ea w3=dac6cd w4=77800a w8=d85503
bad_target_mean            fp32 w1=47134d w2=ab1194 w3=2e6e40 w4=134865 w8=f2afe2
bad_target_mean            fp64 w1=5d7826 w2=c96aff w3=56534b w4=c1da09 w8=982af3
bad_target_minus_100       bf16 w1=c39d2c w2=aa63a2 w3=b2374e w4=099f7b w8=33cbb7
bad_target_minus_100       fp16 w1=af93f1 w2=82924d w3=0dcd0e w4=86ca91 w8=3a3daf
bad_target_minus_100       fp32 w1=fb8d0e w2=7f1ed2 w3=35802b w4=6ac0cd w8=489f70
bad_target_minus_100       fp64 w1=7b6d08 w2=a505cb w3=860ba2 w4=215d1f w8=4fc9ad
bad_target_negative        bf16 w1=6f01d9 w2=fcb16a w3=d3aeb0 w4=35b272 w8=6fc196
bad_target_negative        fp16 w1=925c3f w2=acea54 w3=708ee5 w4=3b25b3 w8=d68c4d
bad_target_negative        fp32 w1=5da63b w2=13a5dc w3=d7618a w4=319712 w8=f796fe
bad_target_negative        fp64 w1=8597aa w2=82b7ed w3=3c54b4 w4=d5429a w8=ba75c2
bias                       bf16 w1=8a3cb9 w2=095b1b w3=eece60 w4=7fcebe w8=4d8e68
bias                       fp16 w1=256c87 w2=051098 w3=6b8f3c w4=83a61a w8=d213ba
bias                       fp32 w1=0ba5db w2=5892f2 w3=5e63bb w4=453831 w8=455aa6
bias                       fp64 w1=819bde w2=dfe054 w3=b4314c w4=a6e32a w8=66dd87
broadcast_upstream         bf16 w1=5d7d95 w2=a61a5e w3=fe547b w4=88a706 w8=f71fd4
broadcast_upstream         fp16 w1=dc569d w2=495c82 w3=cc747c w4=e0f18f w8=b9a420
broadcast_upstream         fp32 w1=96398f w2=62ebff w3=540d70 w4=a673e0 w8=26e149
broadcast_upstream         fp64 w1=9d6754 w2=8c7b29 w3=80f035 w4=bec357 w8=545b67
class_major                bf16 w1=d656d1 w2=77c8bc w3=0044e9 w4=3839f3 w8=9be22f
class_major                fp16 w1=d8dd0a w2=57ec73 w3=692ce1 w4=6007d3 w8=5c28c6
class_major                fp32 w1=0033e6 w2=b77b61 w3=92b24d w4=bd0944 w8=4f2e1e
class_major                fp64 w1=79c51e w2=f7cc87 w3=14bd8e w4=7b3134 w8=4c4768
class_weight               bf16 w1=7806c6 w2=64636a w3=92539e w4=0cd0ad w8=b290e4
class_weight               fp16 w1=ce5196 w2=02d312 w3=46a739 w4=f792a2 w8=33fbc7
class_weight               fp32 w1=a23162 w2=068216 w3=234ba1 w4=53c01b w8=08ead4
class_weight               fp64 w1=44ea4f w2=925061 w3=55c101 w4=ad368d w8=71da56
class_weight_ignored       bf16 w1=134f76 w2=831ed5 w3=436fbb w4=71bd7b w8=d8bc9f
class_weight_ignored       fp16 w1=54cacd w2=559eef w3=8e5c2a w4=26bc6c w8=3835e6
class_weight_ignored       fp32 w1=c7bb4f w2=f4bebc w3=0b7cb1 w4=35084e w8=3f97e6
class_weight_ignored       fp64 w1=fa15e5 w2=c275d2 w3=3f9e32 w4=10b67b w8=a8aa05
class_weight_mean          bf16 w1=262b1b w2=fd3a6d w3=1ca9c0 w4=294bb8 w8=a7ee4d
class_weight_mean          fp16 w1=1b5a89 w2=d3b2d5 w3=34dd28 w4=d956ad w8=371724
class_weight_mean          fp32 w1=b87c4e w2=48f68f w3=70facd w4=68635b w8=3bfa7c
class_weight_mean          fp64 w1=cc473a w2=0a6d39 w3=1590c6 w4=3e52b7 w8=2663c9
class_weight_smoothing     bf16 w1=eafcf6 w2=d4a063 w3=dea465 w4=c2f5b1 w8=a1562c
class_weight_smoothing     fp16 w1=c23830 w2=afc21e w3=c87f61 w4=1bad6a w8=239e2c
class_weight_smoothing     fp32 w1=282d20 w2=3e2906 w3=4b2ad5 w4=3000cb w8=39407e
class_weight_smoothing     fp64 w1=bda43b w2=0d92ba w3=71644b w4=54015c w8=2a8f4e
classic                    bf16 w1=47b981 w1of2=b101d0 w1of3=cc48de w1of4=d68022 w1of8=ab2eaa w2=3c1efd w2of4=2317c9 w2of4s=2317c9 w2of8=cded0f w2of8s=cded0f w3=1cc8ef w4=e48edc w4of8=9855fb w4of8s=9855fb w8=f4b1ac
classic                    fp16 w1=ef4e69 w1of2=9ba2ac w1of3=06052b w1of4=883987 w1of8=a2e539 w2=1059f1 w2of4=dcaf65 w2of4s=dcaf65 w2of8=282a01 w2of8s=282a01 w3=0fc5a9 w4=627d7f w4of8=a47c5e w4of8s=a47c5e w8=e7f495
classic                    fp32 w1=06f484 w1of2=41a1be w1of3=597cb5 w1of4=517d37 w1of8=d5366a w2=7dc074 w2of4=ca07b0 w2of4s=ca07b0 w2of8=d54483 w2of8s=d54483 w3=332e07 w4=78acc4 w4of8=8af281 w4of8s=8af281 w8=7c61ea
classic                    fp64 w1=cacfda w1of2=308f40 w1of3=6e34e6 w1of4=8d5d9b w1of8=b767cd w2=253264 w2of4=e9e367 w2of4s=e9e367 w2of8=22e1f2 w2of8s=22e1f2 w3=7db5b8 w4=08935b w4of8=46501f w4of8s=46501f w8=41642d
distant_maxima             bf16 w1=19d0c0 w2=3b469f w3=5847dd w4=b6cffd w8=e8fe8d
distant_maxima             fp16 w1=5455f3 w2=f516fb w3=ef1edb w4=18784b w8=a8cee8
distant_maxima             fp32 w1=8b0af7 w2=d500fe w3=6ea416 w4=c0b6e5 w8=d3bfcb
distant_maxima             fp64 w1=a3beef w2=02b217 w3=521207 w4=0a0b0f w8=2c5c7e
edge_peak                  bf16 w1=bd2dfa w2=59d972 w3=41659b w4=074fc1 w8=959062
edge_peak                  fp16 w1=4fd790 w2=ff8ccb w3=1211d2 w4=8afa35 w8=4a82be
edge_peak                  fp32 w1=8234be w2=f49128 w3=b955dd w4=37b371 w8=b14e46
edge_peak                  fp64 w1=4eeeef w2=fa40b7 w3=4710ea w4=baff9d w8=721d42
edge_targets               bf16 w1=f9a509 w2=6def82 w3=47a8f1 w4=fd7e83 w8=612ef7
edge_targets               fp16 w1=4d2ae9 w2=f32251 w3=8a5c5b w4=10070c w8=e76b4d
edge_targets               fp32 w1=d44768 w2=904580 w3=ccad5a w4=bba096 w8=a2e661
edge_targets               fp64 w1=3e2eec w2=94d66c w3=63b542 w4=ab07aa w8=d69490
empty_first                bf16 w2=9dce62 w3=f1af4a w4=ed8666 w8=8d15d0
empty_first                fp16 w2=bc0116 w3=fbe517 w4=3641e0 w8=e1b4d0
empty_first                fp32 w2=a0906a w3=5e029c w4=d94a64 w8=a819ee
empty_first                fp64 w2=83dd06 w3=be0cd2 w4=fca42a w8=62f508
empty_last                 bf16 w2=927c6f w3=26cddf w4=ef55b3 w8=672296
empty_last                 fp16 w2=475359 w3=e49b41 w4=860e92 w8=d51aa1
empty_last                 fp32 w2=47102e w3=10253d w4=5d1572 w8=990805
empty_last                 fp64 w2=427424 w3=c18f41 w4=8d6380 w8=7b63d5
entropy_alone              bf16 w1=6909b9 w2=dd5b90 w3=dbe78d w4=5dc44a w8=e2457e
entropy_alone              fp16 w1=c7c94c w2=ef51f6 w3=d0492c w4=cc9978 w8=a91d0e
entropy_alone              fp32 w1=f9ebab w2=abf78c w3=67a7c6 w4=202f25 w8=492b98
entropy_alone              fp64 w1=65e7a0 w2=c2a295 w3=79ac0f w4=e78868 w8=e3816f
every_option               bf16 w1=57c2d9 w1of2=4787c2 w1of3=b28569 w1of4=42a3b8 w1of8=84b98d w2=8f0320 w2of4=09d5b2 w2of4s=09d5b2 w2of8=48a7d6 w2of8s=48a7d6 w3=4e7c94 w4=92fb5e w4of8=70f7be w4of8s=70f7be w8=7b1702
every_option               fp16 w1=44d13a w1of2=8fd5f8 w1of3=196d79 w1of4=f12545 w1of8=c276e5 w2=456759 w2of4=5427fd w2of4s=5427fd w2of8=c2df93 w2of8s=c2df93 w3=b675ee w4=3d9cd7 w4of8=16aec0 w4of8s=16aec0 w8=b5c85d
every_option               fp32 w1=c8a87c w1of2=9d512e w1of3=c163ee w1of4=b92273 w1of8=7f69b1 w2=60c180 w2of4=1b84f6 w2of4s=1b84f6 w2of8=b8be5f w2of8s=b8be5f w3=8c67a4 w4=b0331c w4of8=1dfbda w4of8s=1dfbda w8=e759b9
every_option               fp64 w1=119623 w1of2=682a2e w1of3=07e8f2 w1of4=c1b76d w1of8=26ff52 w2=1bfba1 w2of4=137e78 w2of4s=137e78 w2of8=1408c4 w2of8s=1408c4 w3=c20a5d w4=827219 w4of8=976f01 w4of8s=976f01 w8=c527db
first_rank_targets         bf16 w1=cc677a w2=f2a936 w3=295173 w4=490991 w8=d09660
first_rank_targets         fp16 w1=466f74 w2=54cd02 w3=82890d w4=f3f1c5 w8=186389
first_rank_targets         fp32 w1=97c30d w2=c249fa w3=5eb0d2 w4=b97b15 w8=5ef6b4
first_rank_targets         fp64 w1=d3ff0c w2=aa0dd5 w3=a9b3ec w4=d61a12 w8=bb3e72
flat                       bf16 w1=7f25a8 w2=f831c7 w3=faf600 w4=d0afa0 w8=694aee
flat                       fp16 w1=f16db6 w2=5c1534 w3=4fb1a7 w4=fea355 w8=4c3088
flat                       fp32 w1=74b077 w2=fa0606 w3=c940d8 w4=f21e1a w8=c08afa
flat                       fp64 w1=aee801 w2=572284 w3=a526b1 w4=0e845f w8=e76197
flat_tail                  bf16 w1=07fb83 w2=887ba7 w3=98a23d w4=508aed w8=3875e7
flat_tail                  fp16 w1=0d4b91 w2=42c2bc w3=df9004 w4=553ee5 w8=0b8e3e
flat_tail                  fp32 w1=4059f8 w2=404f6b w3=a63599 w4=aaffcc w8=4dd6c5
flat_tail                  fp64 w1=512311 w2=49b35d w3=79dbbf w4=fabacd w8=0cbcd2
frozen                     bf16 w1=cf7ebd w2=56b568 w3=252b3e w4=869b1b w8=a5c0f7
frozen                     fp16 w1=6d1f13 w2=a9fca7 w3=8b2e86 w4=590d5a w8=a3b6ef
frozen                     fp32 w1=d8e3bf w2=1f7e91 w3=8482c4 w4=da477e w8=cc6e40
frozen                     fp64 w1=6704f9 w2=c57e25 w3=d706af w4=60be22 w8=7edb02
ignored                    bf16 w1=48f9d9 w2=ebe31e w3=2f1e5a w4=067f4c w8=3568be
ignored                    fp16 w1=3582ca w2=f8a977 w3=4c84e7 w4=a0f37d w8=8aeb87
ignored                    fp32 w1=579ab0 w2=8ced15 w3=cb53e7 w4=87e954 w8=fa6c54
ignored                    fp64 w1=400873 w2=04892d w3=dbcd3e w4=4a8075 w8=faa89f
ignored_all                bf16 w1=86d3b5 w2=5b4b26 w3=e8d73b w4=053d05 w8=fbafcc
ignored_all                fp16 w1=d0c524 w2=b90638 w3=1f3dae w4=11fe1a w8=307147
ignored_all                fp32 w1=40f641 w2=562fe8 w3=fa825f w4=b0496d w8=1b0e62
ignored_all                fp64 w1=3407e2 w2=d39f55 w3=d87cef w4=b4ff22 w8=872fc4
ignored_all_sum            bf16 w1=6a1bc9 w2=1016ee w3=d0b6c5 w4=355001 w8=1eef6f
ignored_all_sum            fp16 w1=399690 w2=7db0eb w3=000e12 w4=1f01bf w8=f99314
ignored_all_sum            fp32 w1=4637a3 w2=843234 w3=aea085 w4=263c8b w8=b503bb
ignored_all_sum            fp64 w1=ffc04c w2=e4cde4 w3=72ee6c w4=dbc882 w8=20b49a
ignored_class_0            bf16 w1=2ff40c w2=4e6a58 w3=20ba63 w4=f858e7 w8=a3fb64
ignored_class_0            fp16 w1=b9acd1 w2=de74be w3=97d33d w4=03d0d4 w8=ef4183
ignored_class_0            fp32 w1=db7745 w2=bdec39 w3=3df1d8 w4=6526c5 w8=49bbe3
ignored_class_0            fp64 w1=3484cb w2=b70104 w3=4c2a8a w4=fdf041 w8=083f36
ignored_class_7            bf16 w1=e90c9f w2=6907cf w3=3f9d83 w4=def9ee w8=f4f3a6
ignored_class_7            fp16 w1=d04baa w2=56db9d w3=69dcbb w4=274c54 w8=06e1db
ignored_class_7            fp32 w1=9f79ea w2=6c50ee w3=9bbee3 w4=fde34e w8=a45acd
ignored_class_7            fp64 w1=899369 w2=242be5 w3=d7ede5 w4=9e273e w8=6acff6
ignored_half               bf16 w1=aed15d w2=e215ac w3=795d38 w4=f156b1 w8=2515e2
ignored_half               fp16 w1=30df66 w2=665ddb w3=734b97 w4=244607 w8=9bb28a
ignored_half               fp32 w1=9ea643 w2=2576d8 w3=754b5b w4=f4f295 w8=9aec41
ignored_half               fp64 w1=5f307d w2=c890db w3=aa7039 w4=1916f2 w8=0f9d62
ignored_mean               bf16 w1=ecf900 w2=d5d258 w3=e777d9 w4=3576a2 w8=253fc2
ignored_mean               fp16 w1=7e3ddb w2=ce0f59 w3=4c1a53 w4=154579 w8=7bba78
ignored_mean               fp32 w1=f0d12d w2=4acd88 w3=d7a9a1 w4=83f9b6 w8=d03ff2
ignored_mean               fp64 w1=5ba84a w2=b02c33 w3=1303b0 w4=002497 w8=2e86ed
ignored_past_the_end       bf16 w1=254061 w2=c42ae8 w3=fc682b w4=72f2df w8=e926d3
ignored_past_the_end       fp16 w1=69f8d7 w2=d0797c w3=11a2b0 w4=199157 w8=143af6
ignored_past_the_end       fp32 w1=536dfe w2=62c1a0 w3=f4d894 w4=9cf045 w8=66922d
ignored_past_the_end       fp64 w1=fd7964 w2=2aedc6 w3=ba190c w4=772859 w8=22cd95
ignored_sum                bf16 w1=3dab5d w2=456bb0 w3=d41287 w4=658ce8 w8=556e3d
ignored_sum                fp16 w1=d3115b w2=779699 w3=7943eb w4=6c9799 w8=aa8ca6
ignored_sum                fp32 w1=6e6972 w2=24a0e1 w3=013c72 w4=5a61c3 w8=be8652
ignored_sum                fp64 w1=9d24a5 w2=92cc76 w3=2012e1 w4=c3ea1e w8=7bdf8f
int32_targets              bf16 w1=5e790b w2=327a72 w3=31ae72 w4=5aff11 w8=4a5427
int32_targets              fp16 w1=a24ad7 w2=3c6b1a w3=b09083 w4=6ccbf6 w8=689608
int32_targets              fp32 w1=f98ed4 w2=8c0804 w3=faf952 w4=916d6e w8=7529f3
int32_targets              fp64 w1=040927 w2=bda2e7 w3=fec72c w4=549107 w8=54ec20
last_rank_targets          bf16 w1=26eec2 w2=8a49bf w3=668b9e w4=0c0a9b w8=7f14c1
last_rank_targets          fp16 w1=f4338e w2=55a531 w3=b87ef4 w4=9bf0c4 w8=053ef4
last_rank_targets          fp32 w1=bb1aaf w2=4a0d65 w3=2a8f62 w4=ce6e26 w8=1be676
last_rank_targets          fp64 w1=279915 w2=2d4850 w3=c2bab3 w4=f8a39c w8=c7e088
log_probs_alone            bf16 w1=2649ef w2=76224b w3=169bd1 w4=ab18b6 w8=4de371
log_probs_alone            fp16 w1=f71d83 w2=0d2f6d w3=b7f217 w4=3fcbeb w8=fdafa7
log_probs_alone            fp32 w1=70c674 w2=79d331 w3=e4ca37 w4=bdd978 w8=0f1f3a
log_probs_alone            fp64 w1=a4b95b w2=6d5043 w3=78fe2a w4=363a80 w8=4c941d
logits_1d                  bf16 w1=9a6b54 w2=3f0022 w3=657b14 w4=f8e9c0 w8=98de49
logits_1d                  fp16 w1=5d3b61 w2=a9efc6 w3=80d5b7 w4=2edab3 w8=bb03d9
logits_1d                  fp32 w1=229d72 w2=6006af w3=558423 w4=2920f8 w8=9eb370
logits_1d                  fp64 w1=657612 w2=c512f0 w3=a95713 w4=77a109 w8=20ab5c
logits_2d                  bf16 w1=c73cbd w2=201544 w3=788c88 w4=72b532 w8=dc723d
logits_2d                  fp16 w1=6132a9 w2=a8b5fd w3=5c2acf w4=b8f496 w8=1e0bbc
logits_2d                  fp32 w1=97cdbb w2=7013fb w3=2a0f9d w4=82fe02 w8=f1820d
logits_2d                  fp64 w1=bbf4d6 w2=ca4dbb w3=e78067 w4=2d8bba w8=20abf7
logits_4d                  bf16 w1=e3a5ba w2=523673 w3=98482a w4=9ba170 w8=bc0d79
logits_4d                  fp16 w1=07b30e w2=6d9d83 w3=167daa w4=8e22d2 w8=421927
logits_4d                  fp32 w1=e20748 w2=ca1163 w3=0dac0c w4=b3e32b w8=9df50b
logits_4d                  fp64 w1=9b2587 w2=a1aee3 w3=fb11cc w4=b6e924 w8=181cc4
losing_targets             bf16 w1=77b409 w2=c1b14f w3=81300d w4=8baaf0 w8=6bac6e
losing_targets             fp16 w1=b2e2f0 w2=b2ede5 w3=d5f70c w4=d627bc w8=cd5b0a
losing_targets             fp32 w1=a52a9a w2=7fa8b8 w3=562f7c w4=fa6468 w8=975db3
losing_targets             fp64 w1=dda8da w2=322df2 w3=cd1976 w4=7772c6 w8=c80445
loss_scale                 bf16 w1=c76095 w2=3a4b01 w3=42a9e6 w4=b1e0c7 w8=e4aa6d
loss_scale                 fp16 w1=11994a w2=a729d8 w3=6f8751 w4=0a8ef0 w8=a7174f
loss_scale                 fp32 w1=eadf05 w2=9cb1ea w3=d879b0 w4=da05a6 w8=da94d7
loss_scale                 fp64 w1=ac3e38 w2=cebd2f w3=35bcfa w4=64ba92 w8=45e369
lowest_columns             bf16 w1=2b5fea w2=5eb22a w3=8834b6 w4=5eb5ed w8=a6f241
lowest_columns             fp16 w1=4e1911 w2=0f962e w3=f75f24 w4=7dedc4 w8=bb79dc
lowest_columns             fp32 w1=89be20 w2=b943c2 w3=f59a98 w4=63da6e w8=e60883
lowest_columns             fp64 w1=25e935 w2=3c861a w3=a89d48 w4=4adc7f w8=389cca
many_tokens                bf16 w1=a94bef w2=b485a0 w3=667fad w4=8f5533 w8=c32eff
many_tokens                fp16 w1=3d6824 w2=4ece88 w3=9b374f w4=9d1805 w8=d60764
many_tokens                fp32 w1=da771b w2=4569de w3=712694 w4=740493 w8=619c6c
many_tokens                fp64 w1=01acf6 w2=21bb9e w3=93fed6 w4=8df53d w8=ef300d
many_tokens_mean           bf16 w1=cc9f36 w2=bd59ba w3=8c4e37 w4=c5f843 w8=871c8e
many_tokens_mean           fp16 w1=677998 w2=6c8fa9 w3=2b7b0d w4=cb6eca w8=eb7a65
many_tokens_mean           fp32 w1=284f8a w2=bee2ab w3=2ddcc7 w4=6c243d w8=60671f
many_tokens_mean           fp64 w1=ef3435 w2=f356e1 w3=141aec w4=631765 w8=31c9b3
masked_blocks              bf16 w1=d2dfc0 w2=5d2b80 w3=1a5ee8 w4=c66e30 w8=9c40df
masked_blocks              fp16 w1=08e661 w2=c8f4ea w3=86fd45 w4=69aff7 w8=63b3ec
masked_blocks              fp32 w1=e84b90 w2=b439f1 w3=92306b w4=bc138f w8=1937d9
masked_blocks              fp64 w1=ebb68b w2=f61297 w3=4dea04 w4=ed9235 w8=577798
masked_columns             bf16 w1=805389 w2=ecc684 w3=2326c7 w4=99e52d w8=266a1e
masked_columns             fp16 w1=5fd1e4 w2=7db63b w3=f010d4 w4=0c6a67 w8=fb580b
masked_columns             fp32 w1=9160a1 w2=91e895 w3=054f98 w4=5a8091 w8=71ce63
masked_columns             fp64 w1=260a15 w2=fcbfac w3=577a2e w4=e19e30 w8=5cad9e
masked_shard               bf16 w1=3b2fd6 w2=551649 w3=e87b16 w4=19ec38 w8=3c07bb
masked_shard               fp16 w1=449e71 w2=bf01d3 w3=aebaf4 w4=acc5d0 w8=a95a5a
masked_shard               fp32 w1=16de69 w2=bc4e8e w3=c1d7b2 w4=e377e0 w8=127ef6
masked_shard               fp64 w1=7b8c0c w2=b64470 w3=54b136 w4=1ef1eb w8=e8d6a4
masked_shard_far_down      bf16 w1=5113b4 w2=368c71 w3=74dfe1 w4=310993 w8=4d3b68
masked_shard_far_down      fp16 w1=d93f35 w2=0e8bc0 w3=4059f1 w4=381abe w8=61c46d
masked_shard_far_down      fp32 w1=274f45 w2=096dad w3=d59942 w4=b3b85b w8=d48df0
masked_shard_far_down      fp64 w1=c0a842 w2=5fef06 w3=b10b61 w4=616350 w8=5cf293
mean                       bf16 w1=2a4d44 w2=86e30d w3=a04011 w4=b82dbd w8=b6d0d3
mean                       fp16 w1=9b5309 w2=30e874 w3=16a988 w4=d0f38c w8=27bb05
mean                       fp32 w1=401ff1 w2=96ab69 w3=47d930 w4=fa665d w8=8c71d8
mean                       fp64 w1=c2decb w2=45c1c6 w3=edb2bc w4=6fbcd2 w8=bf7873
mixed_00                   bf16 w1=7382d5 w2=7bb481 w3=33a5cc w4=5ce91a w8=412019
mixed_00                   fp16 w1=a3ddd2 w2=c1b1b0 w3=3d3ab7 w4=78fb79 w8=ac448d
mixed_00                   fp32 w1=260aac w2=d1b1c4 w3=a47598 w4=35c9f5 w8=281a36
mixed_00                   fp64 w1=a61ce5 w2=efb57b w3=46797c w4=554f35 w8=7dba86
mixed_01                   bf16 w1=3c1a75 w2=350d0b w3=63151b w4=303f66 w8=d3c69c
mixed_01                   fp16 w1=2886d3 w2=8fa6ea w3=cf88c8 w4=71379e w8=bc79c0
mixed_01                   fp32 w1=3396b6 w2=0c982e w3=7d6d72 w4=caba84 w8=6f43bf
mixed_01                   fp64 w1=4c050e w2=82c684 w3=fef546 w4=87723a w8=acf785
mixed_02                   bf16 w1=57515a w2=3e47db w3=d1a096 w4=cdeb9e w8=5a3fd8
mixed_02                   fp16 w1=6a6475 w2=de63a9 w3=789463 w4=be2717 w8=a7cecb
mixed_02                   fp32 w1=c10a60 w2=b05d6f w3=a12d7b w4=243f37 w8=629eec
mixed_02                   fp64 w1=7a8e71 w2=f9c774 w3=84ae47 w4=b0af42 w8=c63476
mixed_03                   bf16 w1=f98541 w2=96383e w3=f83a59 w4=bfb96a w8=a5ad00
mixed_03                   fp16 w1=e2eacb w2=034573 w3=07a071 w4=14beac w8=2b6443
mixed_03                   fp32 w1=4af4ad w2=e0e6af w3=114463 w4=d0e05c w8=c9deee
mixed_03                   fp64 w1=0dbcfd w2=5782dd w3=cf9ff1 w4=4619ca w8=ba6acd
mixed_04                   bf16 w1=d09bda w2=29e0aa w3=0067b1 w4=356934 w8=087345
mixed_04                   fp16 w1=6540fe w2=4dc24c w3=600a85 w4=ee9a16 w8=51ac5b
mixed_04                   fp32 w1=ff0db0 w2=c298ab w3=cfc9e6 w4=7226ae w8=5716b1
mixed_04                   fp64 w1=4ef6eb w2=fef8d2 w3=19f2c0 w4=e72e90 w8=bd5830
mixed_05                   bf16 w1=6d0854 w2=98c67f w3=206af0 w4=373fd1 w8=36fe3b
mixed_05                   fp16 w1=09ee1d w2=9d86c7 w3=285a9f w4=0eaae5 w8=85a690
mixed_05                   fp32 w1=178d39 w2=0c5ac9 w3=ca336a w4=419d90 w8=963574
mixed_05                   fp64 w1=d81546 w2=c04dd4 w3=07646f w4=446f1b w8=16bd54
mixed_06                   bf16 w1=e38c9d w2=35f879 w3=92dad2 w4=f66b82 w8=cbb4d9
mixed_06                   fp16 w1=541877 w2=9bec2d w3=e25437 w4=6320a5 w8=dc21bf
mixed_06                   fp32 w1=ab9197 w2=f0c56b w3=069cf6 w4=cd939e w8=1f2968
mixed_06                   fp64 w1=fcc8f3 w2=68943b w3=c5373b w4=18f310 w8=297b4c
mixed_07                   bf16 w1=08662f w2=31fcda w3=a45b56 w4=61d89d w8=4959b8
mixed_07                   fp16 w1=562f39 w2=6bed98 w3=e5e1c5 w4=036edf w8=9cbe98
mixed_07                   fp32 w1=cc1b9c w2=cfabe0 w3=476282 w4=a4120b w8=8f0586
mixed_07                   fp64 w1=d72826 w2=f918cb w3=f3e226 w4=771da7 w8=be82e3
mixed_08                   bf16 w1=9d441a w2=f297d9 w3=53b767 w4=d256aa w8=8ec182
mixed_08                   fp16 w1=67673b w2=e2ae86 w3=8093d1 w4=67ed80 w8=c6d91e
mixed_08                   fp32 w1=805e67 w2=f41381 w3=459f4c w4=910e92 w8=e0e3a3
mixed_08                   fp64 w1=399cd7 w2=1119dd w3=7cc97c w4=85fb93 w8=4fc74a
mixed_09                   bf16 w1=116f88 w2=b7274f w3=50c9ba w4=9203f1 w8=4588c6
mixed_09                   fp16 w1=b1f4d5 w2=b8b96f w3=2f2be3 w4=b98ff9 w8=801258
mixed_09                   fp32 w1=3e5a05 w2=5e728e w3=6d49f0 w4=4e28f5 w8=b7c5c9
mixed_09                   fp64 w1=d1062b w2=2a571a w3=799781 w4=464ba8 w8=31e821
mixed_10                   bf16 w1=d48703 w2=0f15d4 w3=f89928 w4=4778fb w8=a0908c
mixed_10                   fp16 w1=b095f2 w2=56fca6 w3=ed1d0a w4=043e33 w8=eb1f1f
mixed_10                   fp32 w1=e0b8bc w2=6301d6 w3=98288b w4=70f9c0 w8=6bac35
mixed_10                   fp64 w1=5182e2 w2=6e2062 w3=b3f42e w4=9f8800 w8=29c9c7
mixed_11                   bf16 w1=5817c1 w2=73f822 w3=d729fa w4=8d8967 w8=8b5770
mixed_11                   fp16 w1=66c1a2 w2=763baf w3=d8f323 w4=631c6d w8=975e44
mixed_11                   fp32 w1=7b0d0f w2=5a0f50 w3=c2ea11 w4=a4fd54 w8=e28b11
mixed_11                   fp64 w1=eee57f w2=423e9e w3=ab9e47 w4=5cc918 w8=08621e
mixed_12                   bf16 w1=161ec9 w2=7243a9 w3=7a985c w4=df45ab w8=444a55
mixed_12                   fp16 w1=2ae516 w2=550c46 w3=7a703f w4=6b1db0 w8=5fdab2
mixed_12                   fp32 w1=e12b37 w2=bc06af w3=7762a1 w4=c09eb7 w8=dfc34d
mixed_12                   fp64 w1=7b8a40 w2=ae4054 w3=a9fea0 w4=26230f w8=eb5b40
mixed_13                   bf16 w1=d8c3e4 w2=d09a2a w3=6711e9 w4=2cfe82 w8=67a132
mixed_13                   fp16 w1=99b1c4 w2=d50804 w3=d71ab1 w4=d0ac6c w8=d3074c
mixed_13                   fp32 w1=35a2ff w2=e33f8a w3=17c565 w4=84a04f w8=dd3944
mixed_13                   fp64 w1=6faf3f w2=dbb23b w3=549144 w4=d62292 w8=320e16
mixed_14                   bf16 w1=75c6c0 w2=5410b7 w3=618a51 w4=6e8ea6 w8=474faf
mixed_14                   fp16 w1=bd0670 w2=e64f4e w3=1dc343 w4=0f5631 w8=3bf330
mixed_14                   fp32 w1=84a6e5 w2=442e4e w3=29c4f9 w4=612343 w8=264f7a
mixed_14                   fp64 w1=50a98d w2=71d7e3 w3=ee072b w4=fdaba3 w8=fc509f
mixed_15                   bf16 w1=cb41d6 w2=7d6577 w3=1b2e3b w4=3125bd w8=f88e79
mixed_15                   fp16 w1=b80175 w2=8f4b3b w3=bd82e6 w4=e93fb8 w8=04b84d
mixed_15                   fp32 w1=da6b89 w2=32893a w3=134b8b w4=7f3cfb w8=0ea50e
mixed_15                   fp64 w1=305393 w2=34c0b6 w3=125140 w4=0f1931 w8=48e8b0
mixed_16                   bf16 w1=e0999a w2=9e0d49 w3=18ee4e w4=98fe73 w8=fb03d8
mixed_16                   fp16 w1=2bd45a w2=dec4c5 w3=4c7806 w4=3c099a w8=1105d1
mixed_16                   fp32 w1=370775 w2=06518c w3=0e0453 w4=511720 w8=42ed93
mixed_16                   fp64 w1=5168e2 w2=462969 w3=7a1837 w4=da7a96 w8=108132
mixed_17                   bf16 w1=7d8eae w2=ece5bb w3=2e0f7d w4=20471b w8=145b2c
mixed_17                   fp16 w1=2cc66f w2=0a9aff w3=ce1b06 w4=d8a8ad w8=93cc85
mixed_17                   fp32 w1=f25b02 w2=bde136 w3=bde9b8 w4=e2941f w8=e9695c
mixed_17                   fp64 w1=676680 w2=35d78c w3=405b0c w4=040c21 w8=ed0283
mixed_18                   bf16 w1=0501bd w2=bf4580 w3=703abc w4=928228 w8=82a7e9
mixed_18                   fp16 w1=30ae33 w2=0365c5 w3=a4be1d w4=c91d6a w8=f3436e
mixed_18                   fp32 w1=8d41a2 w2=befa42 w3=9f2e62 w4=90c576 w8=a916c9
mixed_18                   fp64 w1=7a3391 w2=07f603 w3=6f5779 w4=096711 w8=b16fa2
mixed_19                   bf16 w1=5d6596 w2=6e9c83 w3=5a37ac w4=a8ee32 w8=ac613c
mixed_19                   fp16 w1=9a8f7d w2=720ea5 w3=d5ee51 w4=2f5b56 w8=6d712f
mixed_19                   fp32 w1=3bb114 w2=66438c w3=91e883 w4=5feb0a w8=dc4a32
mixed_19                   fp64 w1=c85ebe w2=8c7be8 w3=28b27f w4=e35688 w8=936512
mixed_20                   bf16 w1=5ea421 w2=10286a w3=9d689c w4=687331 w8=e3e720
mixed_20                   fp16 w1=207a98 w2=83f839 w3=c32bba w4=4d29c5 w8=45180f
mixed_20                   fp32 w1=2117cd w2=601273 w3=f17ec2 w4=8b59cb w8=e5265b
mixed_20                   fp64 w1=cb9e3d w2=e852a2 w3=540444 w4=0afeeb w8=f60453
mixed_21                   bf16 w1=eb948e w2=90959c w3=31794e w4=249711 w8=8f734b
mixed_21                   fp16 w1=d832d1 w2=e95cec w3=05e7fe w4=72a854 w8=a29e77
mixed_21                   fp32 w1=b4fce0 w2=37cc75 w3=4b2d7c w4=fed54c w8=fd0bc1
mixed_21                   fp64 w1=0e195f w2=632bc0 w3=7c4e3b w4=c806ee w8=47e3ad
mixed_22                   bf16 w1=bff5cb w2=6f5ed6 w3=c6037d w4=e07fca w8=5893f9
mixed_22                   fp16 w1=cc326d w2=1db342 w3=e1db50 w4=df3fcd w8=440c50
mixed_22                   fp32 w1=5ad021 w2=747adf w3=9936d9 w4=f0f1c4 w8=d30867
mixed_22                   fp64 w1=9eea9c w2=9bba2c w3=c03724 w4=433e43 w8=0ec3da
mixed_23                   bf16 w1=2036ed w2=462dbe w3=11bc78 w4=ece6a5 w8=134554
mixed_23                   fp16 w1=dd1434 w2=d47cb4 w3=f9187f w4=88b0a6 w8=047fda
mixed_23                   fp32 w1=1915ca w2=8d4228 w3=4b9639 w4=14025c w8=bfcc3e
mixed_23                   fp64 w1=bbfc10 w2=1b4869 w3=7d19c0 w4=3f05d5 w8=e16da8
mixed_24                   bf16 w1=c20200 w2=a21060 w3=d9416e w4=5ae290 w8=b9ec3e
mixed_24                   fp16 w1=788af5 w2=a388ce w3=5addbc w4=3e0026 w8=ca58ef
mixed_24                   fp32 w1=218ecc w2=1c94f9 w3=3f50dc w4=6fc9f3 w8=df716d
mixed_24                   fp64 w1=937fde w2=1ffd34 w3=37f7f3 w4=6c8223 w8=66b770
mixed_25                   bf16 w1=301779 w2=181938 w3=91ff17 w4=8b8d73 w8=cbbbef
mixed_25                   fp16 w1=fb2bf5 w2=0ca1dd w3=e86383 w4=27028b w8=488512
mixed_25                   fp32 w1=0f7526 w2=257f5f w3=0adfff w4=5b999c w8=c5c584
mixed_25                   fp64 w1=b577d6 w2=73d9b4 w3=56df85 w4=062897 w8=1c7f0f
mixed_26                   bf16 w1=683048 w2=7992e7 w3=4c87b6 w4=61f91b w8=71e2e5
mixed_26                   fp16 w1=9e447d w2=94d856 w3=0eec08 w4=9abe7e w8=eae21e
mixed_26                   fp32 w1=e185e9 w2=cde4ab w3=c0bc7f w4=7bb5ca w8=f1c4f2
mixed_26                   fp64 w1=13f0c8 w2=b0a862 w3=2b3bd7 w4=417071 w8=82c586
mixed_27                   bf16 w1=ea5e3e w2=cffa59 w3=688cf9 w4=4f4b7d w8=15d129
mixed_27                   fp16 w1=661fb6 w2=2e7a92 w3=0df693 w4=ca4bb3 w8=8de2b0
mixed_27                   fp32 w1=f75eca w2=f2b28b w3=49137f w4=f0c327 w8=f2e7e2
mixed_27                   fp64 w1=821503 w2=bdd319 w3=088dd0 w4=515f06 w8=ca303f
mixed_28                   bf16 w1=5dc930 w2=60235d w3=cf7a7a w4=fdc342 w8=5248f8
mixed_28                   fp16 w1=d96f91 w2=a4face w3=ec5c2e w4=49af69 w8=1a4518
mixed_28                   fp32 w1=208be8 w2=ba50fa w3=5d32de w4=984845 w8=93e0c1
mixed_28                   fp64 w1=dc3cc1 w2=7122e8 w3=fdbdcb w4=0adb7a w8=ad9ca8
mixed_29                   bf16 w1=d9aef6 w2=ac5eae w3=9fc69f w4=fab856 w8=4af9ca
mixed_29                   fp16 w1=5239af w2=0ab015 w3=134431 w4=d6ea0c w8=b08e23
mixed_29                   fp32 w1=fb892e w2=ef2629 w3=86d967 w4=949f87 w8=cdbdc1
mixed_29                   fp64 w1=62f21f w2=5c5e0a w3=9f4938 w4=86d147 w8=3932e3
mixed_30                   bf16 w1=599ac6 w2=738962 w3=73726c w4=baa2f1 w8=e10874
mixed_30                   fp16 w1=eb24d4 w2=5d94b0 w3=f65099 w4=bf4965 w8=d90b0e
mixed_30                   fp32 w1=163fe1 w2=a8a9cf w3=f97359 w4=3448a8 w8=e7927b
mixed_30                   fp64 w1=df6824 w2=0b4127 w3=06d328 w4=47776f w8=a82103
mixed_31                   bf16 w1=6279e6 w2=20aac9 w3=7e5508 w4=e61e84 w8=8fad7d
mixed_31                   fp16 w1=2a73cd w2=3151ef w3=9b063c w4=8934a0 w8=7bfbda
mixed_31                   fp32 w1=f49cfc w2=288c80 w3=7c4aa9 w4=6ecaee w8=eeb91e
mixed_31                   fp64 w1=84d2fb w2=701916 w3=c4fd41 w4=3b0dce w8=46778f
mixed_32                   bf16 w1=991384 w2=4467cd w3=846094 w4=39f02c w8=b26be3
mixed_32                   fp16 w1=5cdbda w2=1c8e41 w3=ee18d4 w4=37914c w8=1421fa
mixed_32                   fp32 w1=4270e5 w2=fedd88 w3=20346a w4=63ee4a w8=a2e60b
mixed_32                   fp64 w1=45188c w2=6df6bf w3=265da6 w4=451e98 w8=79618b
mixed_33                   bf16 w1=6ec131 w2=043b81 w3=2c53d9 w4=bfe077 w8=160214
mixed_33                   fp16 w1=8bb898 w2=a0a99b w3=d2ac9e w4=60ca91 w8=95b5c5
mixed_33                   fp32 w1=ceff45 w2=f86059 w3=ace6dd w4=4a344e w8=6ff6bc
mixed_33                   fp64 w1=3a37ad w2=86af9f w3=84d025 w4=2a76d3 w8=01d48e
mixed_34                   bf16 w1=5f5a37 w2=0c181e w3=17e7f5 w4=b26182 w8=65be37
mixed_34                   fp16 w1=50da67 w2=805dc2 w3=66ff6f w4=bc0876 w8=16c6fd
mixed_34                   fp32 w1=b2b0f5 w2=0c7aee w3=9cb560 w4=0eeed7 w8=a910f3
mixed_34                   fp64 w1=788101 w2=610c03 w3=d8cd76 w4=70c54f w8=faa2b2
mixed_35                   bf16 w1=040626 w2=0889ab w3=5b6e2f w4=9088fc w8=869c0a
mixed_35                   fp16 w1=d2aa3b w2=b08da0 w3=3bc4b6 w4=0c2325 w8=b75361
mixed_35                   fp32 w1=cbfeed w2=085e3a w3=b0eb81 w4=f64d64 w8=826e88
mixed_35                   fp64 w1=d296ca w2=f3bbc0 w3=03616f w4=31f8fd w8=ca17c9
mixed_36                   bf16 w1=9c9499 w2=0b6976 w3=627636 w4=ec90d8 w8=5e3cf2
mixed_36                   fp16 w1=39c7b9 w2=27b802 w3=146bee w4=4e230c w8=31b43a
mixed_36                   fp32 w1=324880 w2=612337 w3=b6fae0 w4=4f83e6 w8=e349ed
mixed_36                   fp64 w1=7f2cad w2=75bd2f w3=930307 w4=aa0f33 w8=76ca2d
mixed_37                   bf16 w1=0dde74 w2=ba7b1b w3=71129e w4=7c5ac6 w8=a2d3df
mixed_37                   fp16 w1=0ae632 w2=9c0918 w3=b0dade w4=e7a2e0 w8=99f18d
mixed_37                   fp32 w1=f6f619 w2=6d8312 w3=837d0d w4=baa240 w8=359cd9
mixed_37                   fp64 w1=c0355e w2=1d4b23 w3=977b43 w4=96585a w8=d0589e
mixed_38                   bf16 w1=0f1e39 w2=eeb05e w3=7c9ca7 w4=231afc w8=183328
mixed_38                   fp16 w1=538530 w2=db423a w3=276c29 w4=c337e3 w8=1fb214
mixed_38                   fp32 w1=fd1017 w2=897118 w3=ba6b48 w4=ff28d9 w8=78edb7
mixed_38                   fp64 w1=be83fd w2=071b44 w3=9aa925 w4=4aceca w8=f6be4d
mixed_39                   bf16 w1=493ae6 w2=299c61 w3=5c0faf w4=898b8b w8=c42539
mixed_39                   fp16 w1=67ac16 w2=7d59e2 w3=871f1b w4=f6d7ff w8=37a6e9
mixed_39                   fp32 w1=2f2a24 w2=56a95b w3=3b5ad0 w4=f7be18 w8=bd4c68
mixed_39                   fp64 w1=ca2e9d w2=fefef6 w3=05291b w4=9fa093 w8=6e3950
mixed_40                   bf16 w1=7fb356 w2=d74958 w3=c158d2 w4=ddcb80 w8=75b85e
mixed_40                   fp16 w1=2c6ee2 w2=7a9eb6 w3=51f61f w4=9678cc w8=739f02
mixed_40                   fp32 w1=a07f48 w2=f19e05 w3=a51351 w4=54c590 w8=ccce39
mixed_40                   fp64 w1=a6b057 w2=1b32cb w3=7a2d5f w4=1b7290 w8=922f34
mixed_41                   bf16 w1=f97e7c w2=4d4296 w3=157016 w4=208e28 w8=506af7
mixed_41                   fp16 w1=fe1a1e w2=b94dab w3=018335 w4=c00285 w8=1a210a
mixed_41                   fp32 w1=cce3c5 w2=e176ec w3=e9d44b w4=6fff0f w8=0cedf2
mixed_41                   fp64 w1=8f11d3 w2=288155 w3=dd6076 w4=d140fd w8=5d627f
mixed_42                   bf16 w1=384ae7 w2=5a8f78 w3=921dbd w4=ef4d16 w8=80d8d5
mixed_42                   fp16 w1=3a8400 w2=bd6b35 w3=474095 w4=f46af9 w8=ccaf9a
mixed_42                   fp32 w1=137bae w2=71fbed w3=edbb46 w4=67e2c7 w8=60b456
mixed_42                   fp64 w1=6e9d17 w2=09a224 w3=871679 w4=7cb605 w8=6c2f53
mixed_43                   bf16 w1=7b155a w2=e0f90a w3=820c33 w4=dd0ad9 w8=16f606
mixed_43                   fp16 w1=c706c9 w2=392dd9 w3=a3cfe4 w4=be02cb w8=13a02d
mixed_43                   fp32 w1=7019c9 w2=d24187 w3=9e0113 w4=f7af92 w8=ba5a24
mixed_43                   fp64 w1=d29a48 w2=54eb9f w3=99e9a8 w4=32a3d5 w8=b58bec
no_grad                    bf16 w1=7f3443 w2=e80e90 w3=15d4bd w4=b86d61 w8=42fa5d
no_grad                    fp16 w1=f30843 w2=398303 w3=00d80d w4=e47a28 w8=506c3e
no_grad                    fp32 w1=355cca w2=c91755 w3=32d00d w4=fb4e86 w8=a94092
no_grad                    fp64 w1=c39440 w2=bfc5cb w3=ad576f w4=7f6619 w8=7b0b6e
no_tokens                  bf16 w1=9fca6b w2=01d773 w3=f00a70 w4=e8a219 w8=837743
no_tokens                  fp16 w1=7414eb w2=f43109 w3=8c1f48 w4=b9aa99 w8=aafc1f
no_tokens                  fp32 w1=6382dc w2=e24aae w3=bf559e w4=e2719c w8=2c154b
no_tokens                  fp64 w1=34a631 w2=1a1f60 w3=852ce4 w4=cb8bb3 w8=67362d
offset_down                bf16 w1=3b56d2 w2=afb434 w3=de7627 w4=bc10ca w8=5c9ef1
offset_down                fp16 w1=918401 w2=47c83e w3=158076 w4=d69416 w8=729e95
offset_down                fp32 w1=ef74ea w2=ec3586 w3=e3312c w4=598871 w8=969d27
offset_down                fp64 w1=685629 w2=28ad33 w3=f36815 w4=8d2a22 w8=b38123
offset_up                  bf16 w1=1d7262 w2=0cc828 w3=e6e409 w4=ed80f1 w8=41b973
offset_up                  fp16 w1=d0c86f w2=a7534f w3=918ff2 w4=096c59 w8=c39693
offset_up                  fp32 w1=718c63 w2=4b08c9 w3=c26e77 w4=8a37fb w8=1f7cea
offset_up                  fp64 w1=c836a7 w2=00b56d w3=21a9bc w4=79bf11 w8=51c69e
one_class_per_rank         bf16 w1=26175c w2=71bb12 w3=72b244 w4=aa76f2 w8=415eb4
one_class_per_rank         fp16 w1=f54e45 w2=b6e6bc w3=50169e w4=21b8ab w8=168aae
one_class_per_rank         fp32 w1=37d024 w2=3a365c w3=2da629 w4=221345 w8=3cc091
one_class_per_rank         fp64 w1=080869 w2=4fea75 w3=e4cfe1 w4=13c29d w8=5d6d2e
one_token                  bf16 w1=01319f w2=c07e3c w3=d0896b w4=504f88 w8=8b4878
one_token                  fp16 w1=824e92 w2=e56779 w3=072181 w4=9d8107 w8=4d597c
one_token                  fp32 w1=a37e3e w2=2bf8f1 w3=fd9b5d w4=2e0962 w8=d65d71
one_token                  fp64 w1=d37163 w2=d4feb0 w3=c19e32 w4=fe8bcb w8=48ac4f
options_off                bf16 w1=d24ea0 w2=26a5d4 w3=daa1eb w4=5bf6f3 w8=809552
options_off                fp16 w1=f1a062 w2=146bed w3=9f868b w4=9c35ff w8=42a8e2
options_off                fp32 w1=e1c13e w2=29dccd w3=d17dc7 w4=938210 w8=543b51
options_off                fp64 w1=38fa40 w2=becdb4 w3=7a0164 w4=e03589 w8=724efb
padded                     bf16 w1=732905 w2=6fe00b w3=dcf525 w4=be4e9e w8=0219f4
padded                     fp16 w1=cb15d6 w2=bd4a25 w3=06c6c5 w4=470dc1 w8=744bce
padded                     fp32 w1=b19bf9 w2=164ce9 w3=e84a13 w4=9eb9a9 w8=d50173
padded                     fp64 w1=eb8185 w2=1ae711 w3=926b98 w4=1cd040 w8=7369eb
padded_far_down            bf16 w1=6ab81b w2=6d69bd w3=fa97f6 w4=c70bec w8=3b3b03
padded_far_down            fp16 w1=916638 w2=e3ccaf w3=0e9d41 w4=b2632b w8=44ee24
padded_far_down            fp32 w1=641884 w2=897a53 w3=9394fd w4=93ff02 w8=ff25ce
padded_far_down            fp64 w1=efc1c6 w2=eb8a9a w3=f0c2e7 w4=44da7a w8=f764e5
padded_shard               bf16 w2=93d1b5 w3=504c43 w4=b8468e w8=720687
padded_shard               fp16 w2=228089 w3=8ddbfd w4=ecae0b w8=a21d6a
padded_shard               fp32 w2=3b23d3 w3=68f8a9 w4=599db3 w8=a2f477
padded_shard               fp64 w2=b18965 w3=97ccbb w4=61b00e w8=58790f
padded_smoothing           bf16 w1=449d64 w2=19efa5 w3=daea94 w4=ee7787 w8=15b747
padded_smoothing           fp16 w1=761f50 w2=706616 w3=af72bb w4=cde2f0 w8=6ae664
padded_smoothing           fp32 w1=eca1cd w2=d30b55 w3=baed5b w4=82b455 w8=bf5388
padded_smoothing           fp64 w1=d6f81c w2=3f716b w3=59b90c w4=dd63b6 w8=e459cc
padded_softcap             bf16 w1=6a69bf w2=6af0cc w3=950fe6 w4=202c55 w8=8243ea
padded_softcap             fp16 w1=5f7ec9 w2=e2ae63 w3=ece6a8 w4=b0c38d w8=69ba22
padded_softcap             fp32 w1=a9cbfa w2=635ff2 w3=7773c1 w4=f74bad w8=7d2dce
padded_softcap             fp64 w1=3d48db w2=f09ca0 w3=b6f0af w4=a6e8d1 w8=5cd1c2
past_2_31                  bf16 w1=866b2e w2=31eb6c w3=121adf w4=abb623 w8=31bcc6
per_token                  bf16 w1=c5f76a w1of2=3ff4b6 w1of3=7dc773 w1of4=3d387f w1of8=6191bb w2=8f831a w2of4=461cf8 w2of4s=461cf8 w2of8=9cde2e w2of8s=9cde2e w3=f896d3 w4=6aeb48 w4of8=6d3e63 w4of8s=6d3e63 w8=0fc82d
per_token                  fp16 w1=d08001 w1of2=08a3c5 w1of3=eea6e0 w1of4=4ae838 w1of8=ebad6b w2=966045 w2of4=c893bc w2of4s=c893bc w2of8=2668c5 w2of8s=2668c5 w3=5a4d79 w4=491d4b w4of8=a3a962 w4of8s=a3a962 w8=667dcc
per_token                  fp32 w1=8e1e96 w1of2=77ef48 w1of3=81fc3d w1of4=3ff528 w1of8=d00272 w2=33a59c w2of4=5c6eda w2of4s=5c6eda w2of8=595e28 w2of8s=595e28 w3=dde07b w4=4149b0 w4of8=c5bb5e w4of8s=c5bb5e w8=d29d11
per_token                  fp64 w1=7595bd w1of2=fd2770 w1of3=c0afbc w1of4=02d4ab w1of8=80e8b5 w2=b63a43 w2of4=b171bd w2of4s=b171bd w2of8=fd47bd w2of8s=fd47bd w3=24dcc3 w4=cddeba w4of8=3e4044 w4of8s=3e4044 w8=d583db
reuse                      bf16 w1=7d355f w2=ea79f8 w3=925d0a w4=35ca9b w8=0b653b
reuse                      fp16 w1=eb8ef4 w2=500ac5 w3=4f7edf w4=954e46 w8=426548
reuse                      fp32 w1=44bede w2=8eb3b3 w3=652db1 w4=1f9dfa w8=5e8a47
reuse                      fp64 w1=94a3e8 w2=83390d w3=64d0b5 w4=2df028 w8=616c1f
reuse_options              bf16 w1=ddecec w2=550d87 w3=245758 w4=65932d w8=02ad2a
reuse_options              fp16 w1=093501 w2=801836 w3=f9699e w4=021786 w8=2d8f7a
reuse_options              fp32 w1=7f4b44 w2=8f3a40 w3=218b5d w4=347858 w8=196d5b
reuse_options              fp64 w1=92e366 w2=662472 w3=c64411 w4=670c85 w8=57f2d2
rising                     bf16 w1=1b75dc w2=3cee4a w3=cc23a8 w4=0da817 w8=038374
rising                     fp16 w1=06e359 w2=e93d2c w3=272342 w4=29a4bb w8=980a8b
rising                     fp32 w1=b3be38 w2=8a2af1 w3=9f9af6 w4=2f7a4e w8=bd36f1
rising                     fp64 w1=aa45bb w2=294a35 w3=e66100 w4=e6fd3c w8=0964a3
row_broadcast_upstream     bf16 w1=259351 w2=44879e w3=57b31c w4=f013cf w8=cd056f
row_broadcast_upstream     fp16 w1=f18014 w2=4bb579 w3=0641dd w4=3dbdd3 w8=940f8d
row_broadcast_upstream     fp32 w1=26709b w2=108f8e w3=b99a8b w4=ec2f1a w8=e1cf83
row_broadcast_upstream     fp64 w1=f69c48 w2=221074 w3=d604ab w4=1a883b w8=143b13
scale_1000                 bf16 w1=53fb9e w2=a408da w3=ac13aa w4=18a46a w8=0a6afe
scale_1000                 fp16 w1=8811c3 w2=8161f9 w3=27bd75 w4=51f5cf w8=0d1d40
scale_1000                 fp32 w1=1f089e w2=cd02b6 w3=5df707 w4=9e6999 w8=364008
scale_1000                 fp64 w1=e6a430 w2=b1a443 w3=731a4e w4=94474d w8=e5a9f2
scale_30                   bf16 w1=d901b1 w2=577cc5 w3=caf9c3 w4=cea724 w8=76bb53
scale_30                   fp16 w1=c91dd3 w2=4c2fa9 w3=257539 w4=512771 w8=1681cf
scale_30                   fp32 w1=7f34ea w2=dad581 w3=7ec3cc w4=22fb73 w8=15c449
scale_30                   fp64 w1=817d95 w2=fdcb44 w3=c5f1a3 w4=17f1f6 w8=40aa0c
scale_max                  bf16 w1=bdba30 w2=db07fa w3=975ca3 w4=2965ee w8=abb0ab
scale_max                  fp16 w1=c9a3dc w2=958844 w3=4cbc35 w4=ab9bce w8=ef99b5
scale_max                  fp32 w1=3fb6a5 w2=de300c w3=638c27 w4=541bb9 w8=c12500
scale_max                  fp64 w1=ff2f64 w2=5d5fc2 w3=205360 w4=4f4439 w8=655c54
shifted                    bf16 w1=5bc6bd w2=faccaa w3=b72021 w4=396c46 w8=a7f1d5
shifted                    fp16 w1=84cf0d w2=a8937f w3=573080 w4=3c0a72 w8=3b40c5
shifted                    fp32 w1=c25335 w2=abf9e0 w3=03359a w4=5a95c0 w8=bd9d7b
shifted                    fp64 w1=1fb2d5 w2=45b2a5 w3=3efd25 w4=ce5487 w8=4528c8
sliced                     bf16 w1=9bc4c0 w2=e5c1ad w3=68f610 w4=257b2e w8=ba4b28
sliced                     fp16 w1=639216 w2=ea4095 w3=104cfc w4=7458c9 w8=acfb8a
sliced                     fp32 w1=f60f81 w2=e2eff7 w3=460b9e w4=e3ae9a w8=0a0d87
sliced                     fp64 w1=e91d3c w2=e3c214 w3=e8acd4 w4=0c555e w8=5e307d
smoothing                  bf16 w1=053836 w2=d0b658 w3=23626a w4=cdac54 w8=cd5689
smoothing                  fp16 w1=484bd9 w2=e65cf9 w3=a01178 w4=7fea5c w8=9235f0
smoothing                  fp32 w1=b1e302 w2=652bec w3=4c2762 w4=6d017e w8=014ab0
smoothing                  fp64 w1=c167e6 w2=6c0d27 w3=6a7d26 w4=538d71 w8=12995f
smoothing_1000             bf16 w1=e81d19 w2=8c66f1 w3=136228 w4=5931fd w8=b953a7
smoothing_1000             fp16 w1=2806f0 w2=093dbf w3=d13e1d w4=5ff91e w8=9cce70
smoothing_1000             fp32 w1=68cde6 w2=e8e175 w3=04b1ec w4=cfeb93 w8=728ee5
smoothing_1000             fp64 w1=76be06 w2=cd9dbf w3=5a1852 w4=074d6d w8=fc381e
smoothing_heavy            bf16 w1=b20d37 w2=b5b06c w3=113b2b w4=f9aba8 w8=444b2c
smoothing_heavy            fp16 w1=f3ddfc w2=0be535 w3=c066a5 w4=9ff742 w8=c1f326
smoothing_heavy            fp32 w1=27ae15 w2=3936e7 w3=24ee35 w4=3aeae6 w8=3484d9
smoothing_heavy            fp64 w1=dae045 w2=0daf99 w3=74f0ee w4=b8bfb6 w8=908049
smoothing_ignored          bf16 w1=8bb60c w2=ae1f54 w3=a6c2e1 w4=d00f84 w8=8abe35
smoothing_ignored          fp16 w1=ff70f8 w2=12ccfb w3=2230ed w4=ade77a w8=b4944d
smoothing_ignored          fp32 w1=5a8b88 w2=437fad w3=980a82 w4=ce74e5 w8=83206b
smoothing_ignored          fp64 w1=8e33ee w2=9e322d w3=07946b w4=506bc0 w8=7e78a3
smoothing_underflow        bf16 w1=80c233 w2=6e5fa5 w3=ed8b2a w4=474840 w8=a6dc52
smoothing_underflow        fp16 w1=275855 w2=c78863 w3=2a20a7 w4=d94446 w8=68b17f
smoothing_underflow        fp32 w1=ce5635 w2=676e7d w3=f04d21 w4=0af0ea w8=e475bb
smoothing_underflow        fp64 w1=484677 w2=8897cb w3=be86e6 w4=5dceb3 w8=4fc5dd
softcap                    bf16 w1=e21002 w2=43bb63 w3=05dc3b w4=efbf3d w8=6d1477
softcap                    fp16 w1=4cd160 w2=678a74 w3=0e3830 w4=dc3c8d w8=2aa8f0
softcap                    fp32 w1=77dcc8 w2=d426b3 w3=b09bc4 w4=cb606c w8=071272
softcap                    fp64 w1=95aa22 w2=48dd43 w3=9638f4 w4=08a40c w8=fdb6e1
softcap_far_down           bf16 w1=464075 w2=60b79f w3=15e5ae w4=7f0391 w8=0264f7
softcap_far_down           fp16 w1=902851 w2=b2948b w3=757e3e w4=ab368d w8=628177
softcap_far_down           fp32 w1=916220 w2=d935ea w3=bdf48a w4=de29c4 w8=d1e9fe
softcap_far_down           fp64 w1=d59b8a w2=e673ef w3=a7c0a5 w4=b5736d w8=9e03eb
square                     bf16 w1=f82fef w2=dbf642 w3=625cb5 w4=6b86bc w8=e629da
square                     fp16 w1=cb73df w2=486923 w3=e1aa14 w4=83b62e w8=e3af3f
square                     fp32 w1=d7876a w2=1f94cc w3=905dc7 w4=459e3b w8=38d1be
square                     fp64 w1=9fc6fe w2=aeb250 w3=516eab w4=12ef2e w8=95d626
stepped                    bf16 w1=683a26 w2=b98872 w3=d14959 w4=550028 w8=f85651
stepped                    fp16 w1=a1c385 w2=da5ca6 w3=fa0fc8 w4=54b9ea w8=899d05
stepped                    fp32 w1=a5e69d w2=2567b3 w3=1f8d3b w4=856884 w8=dd54c7
stepped                    fp64 w1=3f5bab w2=1c5327 w3=258910 w4=80cafb w8=e8f626
stepped_targets            bf16 w1=6b942d w2=73c96b w3=27ed8b w4=68baa1 w8=572bf3
stepped_targets            fp16 w1=09bfac w2=dea5bc w3=cb1d89 w4=18bb01 w8=2e59d8
stepped_targets            fp32 w1=a6aac7 w2=99225e w3=eb6c51 w4=1b78cc w8=781768
stepped_targets            fp64 w1=fed0b0 w2=9c082f w3=21d570 w4=a58e9b w8=56b68c
sum                        bf16 w1=4713f9 w2=6cb389 w3=fd90a6 w4=9fa4c9 w8=6f5759
sum                        fp16 w1=7dedc5 w2=970060 w3=d399ef w4=144d12 w8=d6aafc
sum                        fp32 w1=d90ed6 w2=4c1635 w3=86ab4c w4=396ed9 w8=290bcc
sum                        fp64 w1=38c7ba w2=20f571 w3=a7bfec w4=97350d w8=907a98
temperature                bf16 w1=3f02c7 w2=e1adf5 w3=7c732f w4=b150dc w8=602bd0
temperature                fp16 w1=9a2c1e w2=c75e35 w3=701913 w4=ed3c01 w8=b6d5c9
temperature                fp32 w1=1b2315 w2=d8c593 w3=c21da4 w4=84c882 w8=9af4d6
temperature                fp64 w1=de450a w2=aa8be5 w3=741c96 w4=ed32d8 w8=97dd42
temperature_hot            bf16 w1=1ec1c4 w2=0f8d2c w3=85214a w4=499dcd w8=340d7a
temperature_hot            fp16 w1=6cf817 w2=214860 w3=0d49c8 w4=465dc7 w8=6d067b
temperature_hot            fp32 w1=b371b4 w2=9b2a56 w3=a8a7a3 w4=ba0d52 w8=6307ac
temperature_hot            fp64 w1=a96be6 w2=d3320a w3=4891af w4=1dd847 w8=700002
ties                       bf16 w1=ec83cf w2=9a7bbc w3=d387c1 w4=4eb3cc w8=f16cab
ties                       fp16 w1=8791f3 w2=2baf80 w3=2db6c0 w4=45ac6a w8=761e17
ties                       fp32 w1=bbae25 w2=82be54 w3=2a40cc w4=2825d8 w8=bc86e6
ties                       fp64 w1=467d62 w2=ba0c1a w3=95534f w4=dee0dc w8=ee5b97
tiny_upstream              bf16 w1=aa9d91 w2=14b849 w3=d0d0f5 w4=49ed20 w8=3e1e65
tiny_upstream              fp16 w1=f0aa05 w2=a32f70 w3=84e5ef w4=41301f w8=325121
tiny_upstream              fp32 w1=638120 w2=e3a87b w3=5bf101 w4=326ea6 w8=b84a1b
tiny_upstream              fp64 w1=882f47 w2=54be46 w3=2bf522 w4=5afe2d w8=36e7a4
token_temperature          bf16 w1=9d7c27 w2=0690cd w3=26e278 w4=d3cca3 w8=aacc00
token_temperature          fp16 w1=09d609 w2=bb6a75 w3=4c74c4 w4=56ff9e w8=317ba2
token_temperature          fp32 w1=028cce w2=4cae70 w3=b09f46 w4=2c7f39 w8=65e390
token_temperature          fp64 w1=5e9b10 w2=36fc32 w3=90fb94 w4=872551 w8=a544a4
tokens_66000               bf16 w1=1589b6 w2=6c41ce w3=e0db6b w4=99dc4f w8=5b9211
tokens_66000               fp16 w1=664f89 w2=4afb0e w3=caf727 w4=c73d3c w8=a61a0b
tokens_66000               fp32 w1=0ed5ec w2=a7f43a w3=f8bde2 w4=251df6 w8=5cd7a8
tokens_66000               fp64 w1=0c7ce6 w2=4bc9e4 w3=6afb78 w4=629ffe w8=260628
transposed                 bf16 w1=4346ba w2=c59e61 w3=68b02a w4=f7ce4f w8=32d8b8
transposed                 fp16 w1=83af21 w2=184b13 w3=208e9a w4=cec586 w8=8c67e6
transposed                 fp32 w1=1db3e9 w2=80f79a w3=862288 w4=163508 w8=ff8a4a
transposed                 fp64 w1=adee4e w2=738d5f w3=6da9e1 w4=31751b w8=19e936
transposed_targets         bf16 w1=54630a w2=adf290 w3=82c8c1 w4=5594a8 w8=3d9c23
transposed_targets         fp16 w1=d4d134 w2=d1a194 w3=e59dc1 w4=d5c162 w8=4ff539
transposed_targets         fp32 w1=5d4f8f w2=55f21a w3=35369d w4=dc5c44 w8=5fa222
transposed_targets         fp64 w1=0fe6b2 w2=6598b5 w3=19ad45 w4=3d5f37 w8=51395d
transposed_upstream        bf16 w1=c0c0b0 w2=baf197 w3=e49256 w4=ddbb54 w8=dc0aeb
transposed_upstream        fp16 w1=7b7454 w2=4c3320 w3=8e7c5f w4=dcb711 w8=7231f0
transposed_upstream        fp32 w1=6b292d w2=44264a w3=74bed9 w4=ef2f71 w8=b50d35
transposed_upstream        fp64 w1=198343 w2=841ca7 w3=92f583 w4=e37805 w8=b09926
unaligned                  bf16 w1=b04243 w2=4ca217 w3=813e2b w4=8d872c w8=c6b224
unaligned                  fp16 w1=bd17c1 w2=9e1ca5 w3=2589f4 w4=e5c679 w8=215ba6
unaligned                  fp32 w1=ab83e8 w2=9720f9 w3=d35d09 w4=efa598 w8=ce463c
unaligned                  fp64 w1=35cc88 w2=5d5286 w3=13f0d0 w4=25efed w8=0280ba
uneven                     bf16 w2=527b76 w3=209895 w4=b187a0 w8=ed370e
uneven                     fp16 w2=ce4f2b w3=2131d9 w4=7ef9a0 w8=495d51
uneven                     fp32 w2=933e7e w3=1372a7 w4=018e7c w8=a426d7
uneven                     fp64 w2=fd7b3a w3=8d9b89 w4=c9b738 w8=cb52f0
uneven_options             bf16 w2=cd0a76 w3=4ce291 w4=6f26c2 w8=6d50ef
uneven_options             fp16 w2=f1d730 w3=9d2c9f w4=0d12cd w8=1513a0
uneven_options             fp32 w2=b3f444 w3=b8205c w4=761f27 w8=803c70
uneven_options             fp64 w2=e7ff5c w3=e197d9 w4=a462d7 w8=6f10ac
unit_scale                 bf16 w1=5c9152 w2=4aae85 w3=3cefde w4=32ad8f w8=fd2c2a
unit_scale                 fp16 w1=1e3850 w2=f9923f w3=21f8fd w4=5b6b78 w8=b6e677
unit_scale                 fp32 w1=1c5f91 w2=33de85 w3=a225d3 w4=a126eb w8=94f9ae
unit_scale                 fp64 w1=cc9a85 w2=83bff0 w3=25e1f9 w4=0b956b w8=65776a
vocab_128256_flat          bf16 w1=8e0bbc w2=27ac27 w3=c93de1 w4=369770 w8=a8ae53
vocab_128256_flat          fp16 w1=22ca82 w2=3078ec w3=ccaf6a w4=73854e w8=1cf540
vocab_128256_flat          fp32 w1=3b8bb2 w2=b14d4c w3=172582 w4=b627a5 w8=fa2fdd
vocab_128256_flat          fp64 w1=8c75e3 w2=8807dc w3=138d3b w4=a949e2 w8=96b8c4
vocab_128256_flat_tail     bf16 w1=ee8170 w2=26d50d w3=940307 w4=02d8b2 w8=84dd6f
vocab_128256_flat_tail     fp16 w1=f6585e w2=641464 w3=9db6d3 w4=c666c1 w8=6c3df3
vocab_128256_flat_tail     fp32 w1=90e81b w2=e18b9c w3=2052d9 w4=bfed8f w8=1cced7
vocab_128256_flat_tail     fp64 w1=8802d0 w2=99f973 w3=7b4908 w4=d74075 w8=9f88b1
vocab_151936_masked        bf16 w1=a90d6a w2=45979e w3=0ef64e w4=04a28f w8=eb6129
vocab_151936_masked        fp16 w1=2b38d6 w2=f48ead w3=79d1e2 w4=9f28ff w8=5ad5ae
vocab_151936_masked        fp32 w1=767875 w2=97f623 w3=a74ebd w4=3d7b88 w8=95254f
vocab_151936_masked        fp64 w1=04ded1 w2=563f0d w3=71ca96 w4=11f8d9 w8=33676b
vocab_262144               bf16 w1=57abfe w2=63717e w3=1acab5 w4=d29072 w8=9eb38e
vocab_262144               fp16 w1=d9e199 w2=c43f49 w3=ba8377 w4=c0fa4c w8=ccb5e9
vocab_262144               fp32 w1=128547 w2=fbc99a w3=6ef046 w4=c0dfbb w8=43bb11
vocab_262144               fp64 w1=39fd2d w2=df4e08 w3=bf6ea8 w4=b80f86 w8=6c39f8
vocab_32000                bf16 w1=832d3a w2=2341d1 w3=b749b8 w4=260ad3 w8=68ac7f
vocab_32000                fp16 w1=8f014b w2=bae170 w3=2b7da4 w4=3c9f91 w8=29222a
vocab_32000                fp32 w1=bdcc93 w2=240679 w3=87cf6b w4=a03772 w8=203e1a
vocab_32000                fp64 w1=1401bd w2=b7a035 w3=87bdd3 w4=d2a11b w8=5b9770
vocab_32000_smoothing      bf16 w1=5563ed w2=b95f38 w3=ccc6d9 w4=8a6898 w8=9ec3f7
vocab_32000_smoothing      fp16 w1=3fc371 w2=4551e7 w3=ffea23 w4=8240ab w8=967f57
vocab_32000_smoothing      fp32 w1=51eb0e w2=1165ae w3=f713b3 w4=8bc094 w8=8ce49a
vocab_32000_smoothing      fp64 w1=9aa602 w2=35c82f w3=3be584 w4=c01a13 w8=2ae901
vocab_50257                bf16 w1=5b97c9 w2=c64d53 w3=2ac598 w4=02987d w8=51e875
vocab_50257                fp16 w1=772cdc w2=85c09b w3=b26fe6 w4=b7b367 w8=758287
vocab_50257                fp32 w1=39e7f2 w2=560cf6 w3=468c5e w4=fee400 w8=910f42
vocab_50257                fp64 w1=6611e5 w2=d30cda w3=ea5f67 w4=11dab7 w8=923fa0
vocab_50257_padded         bf16 w1=b8e6bc w2=6ee860 w3=aaf358 w4=b29a11 w8=0d4e87
vocab_50257_padded         fp16 w1=afa14c w2=5ca392 w3=dfa82f w4=fd37bd w8=3b9e8e
vocab_50257_padded         fp32 w1=47b60d w2=28e47d w3=c77b77 w4=68dd8b w8=d1f122
vocab_50257_padded         fp64 w1=e67ec0 w2=3b6023 w3=bbd33e w4=a9d2ae w8=b4de83
vocab_50257_uneven         bf16 w2=3395e8 w3=15243d w4=3da1b4 w8=b393ca
vocab_50257_uneven         fp16 w2=7cab7e w3=c7fe69 w4=ae6e43 w8=e8440e
vocab_50257_uneven         fp32 w2=135d7c w3=9fae18 w4=6784dc w8=7fa00b
vocab_50257_uneven         fp64 w2=afdf7e w3=81ca33 w4=5bd01f w8=86828b
width_1023                 bf16 w1=ed75d6 w2=d9f3dc w3=b4527a w4=c60793 w8=1a756c
width_1023                 fp16 w1=9f2dff w2=ebbb9a w3=f1d36f w4=648cbb w8=db148e
width_1023                 fp32 w1=f5a23a w2=623b61 w3=0dd71c w4=a47334 w8=5cc896
width_1023                 fp64 w1=7f55a1 w2=748d7c w3=7bc559 w4=ccef37 w8=b9c708
width_127                  bf16 w1=11bf98 w2=34a57f w3=a2ccbb w4=2a583d w8=7df914
width_127                  fp16 w1=108665 w2=3c2aa1 w3=025689 w4=a34f35 w8=f16207
width_127                  fp32 w1=9f74c9 w2=59ffda w3=c86bce w4=ef9dd8 w8=c47464
width_127                  fp64 w1=d2e63b w2=418cac w3=c71286 w4=bf4eff w8=1295b9
width_129                  bf16 w1=31a4df w2=c82f68 w3=3f3e09 w4=173cc9 w8=5a2e51
width_129                  fp16 w1=847a1f w2=4d53c4 w3=71fb26 w4=34ccdb w8=b6b803
width_129                  fp32 w1=518988 w2=8c5b60 w3=ba219c w4=95b719 w8=f1a443
width_129                  fp64 w1=01591f w2=ab1a77 w3=aa2178 w4=2b7096 w8=cdcc29
width_4097                 bf16 w1=1f806f w2=d9ee14 w3=496b71 w4=6db2c7 w8=0641f4
width_4097                 fp16 w1=45adee w2=b0bfcd w3=33413e w4=298e50 w8=b02a62
width_4097                 fp32 w1=12d4c7 w2=a3ed7c w3=825228 w4=6e8563 w8=3e1284
width_4097                 fp64 w1=703415 w2=9d7aab w3=c38040 w4=85559b w8=c683da
width_64                   bf16 w1=c6b9fa w2=5980ce w3=04baa0 w4=3f3ab3 w8=b7f05e
width_64                   fp16 w1=0dea1e w2=6f1e7f w3=aa0642 w4=38823b w8=d4a0d9
width_64                   fp32 w1=1f7d1b w2=765951 w3=23f08b w4=63c781 w8=2d3c8c
width_64                   fp64 w1=c1a83b w2=d8e788 w3=9f6a01 w4=eb005a w8=517bb3
winning_targets            bf16 w1=8a606d w2=4bf575 w3=464b64 w4=7ee1c8 w8=2ecfcd
winning_targets            fp16 w1=2dcfcd w2=f1ad34 w3=d12d75 w4=0471e2 w8=b291c4
winning_targets            fp32 w1=0dd6a0 w2=4d7ff5 w3=ac5175 w4=133a2c w8=40e0dd
winning_targets            fp64 w1=96ee51 w2=4663c2 w3=d704a0 w4=292885 w8=87d530
z_loss                     bf16 w1=9a7b0f w2=f16c3e w3=c2dabc w4=a0fcd4 w8=e7f43c
z_loss                     fp16 w1=a26bf2 w2=e12930 w3=01f0b1 w4=fc69d8 w8=5c6839
z_loss                     fp32 w1=4e0b91 w2=bdc991 w3=aa8efb w4=b8ae92 w8=4c9656
z_loss                     fp64 w1=8d5971 w2=2e03b8 w3=6ede45 w4=0bef92 w8=dcb8d6
z_loss_ignored             bf16 w1=a636bc w2=a0ea3e w3=8076e9 w4=f2b749 w8=1f5822
z_loss_ignored             fp16 w1=fdb36e w2=824ad8 w3=1eb1ee w4=52bb03 w8=aaa4d6
z_loss_ignored             fp32 w1=4b4f65 w2=f472fa w3=397662 w4=b2d16c w8=5e289a
z_loss_ignored             fp64 w1=7b94c2 w2=b837b3 w3=be9b9a w4=925505 w8=b72f66
""",
    )


def test_the_sequence_inputs_stay():
    assert_expected_inline(
        tables.hashes("sequence"),
        """\
all_negative               bf16 w1=53fd2c w2=fc2891 w3=5d593a w4=d1a7dc w8=931913
all_negative               fp16 w1=3d43df w2=6050a3 w3=ec5e12 w4=0cfbaa w8=b532cf
all_negative               fp32 w1=907520 w2=39bd2f w3=1c9929 w4=60aa15 w8=a180b0
all_negative               fp64 w1=6e7329 w2=921435 w3=e06f00 w4=223cf6 w8=208624
autocast                   bf16 w1=1ce7c5 w2=3a0e55 w3=116a8c w4=2bcf22 w8=20bf7e
autocast                   fp16 w1=d88544 w2=fca31c w3=ef3e59 w4=aa27ff w8=19c90f
autocast                   fp32 w1=cbea02 w2=3ba3e8 w3=a26c52 w4=351b30 w8=c7db2a
autocast                   fp64 w1=b13880 w2=d91315 w3=61f124 w4=a583e7 w8=86c45e
bad_target_2_32            bf16 w1=1ffd95 w2=caf86c w3=6f701c w4=c1f479 w8=d1007b
bad_target_2_32            fp16 w1=50acba w2=ae8e88 w3=81754c w4=42a0f0 w8=17b221
bad_target_2_32            fp32 w1=53a627 w2=c32e9b w3=593d06 w4=0ad2f8 w8=38532e
bad_target_2_32            fp64 w1=314e59 w2=cab4d1 w3=128181 w4=16e9b1 w8=5bf10a
bad_target_at_the_end      bf16 w1=26bde4 w2=7d6aee w3=894b6a w4=2dcbeb w8=ea8e58
bad_target_at_the_end      fp16 w1=8927fa w2=ddef65 w3=d78e7c w4=422b82 w8=de2980
bad_target_at_the_end      fp32 w1=1c7ea1 w2=331546 w3=e67476 w4=c87007 w8=c12bf1
bad_target_at_the_end      fp64 w1=fa804a w2=1e1ebc w3=a7597e w4=a3c002 w8=5bb2a6
bad_target_in_padding      bf16 w1=e3f9dc w2=825f5e w3=ea2422 w4=124bcb w8=6d5e62
bad_target_in_padding      fp16 w1=12a419 w2=01e385 w3=b4903e w4=49600c w8=b39ae5
bad_target_in_padding      fp32 w1=eb7ac6 w2=1fb393 w3=33d4ed w4=40f669 w8=cce911
bad_target_in_padding      fp64 w1=7dc8bd w2=7e0d99 w3=9458bd w4=4e5583 w8=157c28
bad_target_mean            bf16 w1=fbdf51 w2=9df431 w3=3f20d5 w4=a84470 w8=002377
bad_target_mean            fp16 w1=853cc6 w2=b642dc w3=26898a w4=e086f7 w8=99bbf5
bad_target_mean            fp32 w1=7fef34 w2=da8f2f w3=f54206 w4=16d6b4 w8=2de4a8
bad_target_mean            fp64 w1=b1c535 w2=caa173 w3=cd1464 w4=372e20 w8=bc2cdb
bad_target_minus_100       bf16 w1=9ef7c7 w2=6c8578 w3=62dac4 w4=b6ad01 w8=c82e70
bad_target_minus_100       fp16 w1=b1f5ec w2=e73782 w3=ccd026 w4=acfcec w8=a7fc93
bad_target_minus_100       fp32 w1=3f35f3 w2=08bf9a w3=3eb7e3 w4=824da8 w8=0c9c05
bad_target_minus_100       fp64 w1=8fd01b w2=7ba05f w3=8a775a w4=de3a2b w8=d04d23
bad_target_negative        bf16 w1=4e31cd w2=11102d w3=65bf7a w4=fb8ccc w8=9c26e4
bad_target_negative        fp16 w1=430ad9 w2=45134a w3=7aae26 w4=7854d4 w8=be57a0
bad_target_negative        fp32 w1=f64eb7 w2=e6c165 w3=2d28c4 w4=edabc0 w8=029e1c
bad_target_negative        fp64 w1=d9c8c5 w2=94bb30 w3=bdf954 w4=c4206f w8=2d8dea
broadcast_upstream         bf16 w1=74bb07 w2=7f6d61 w3=b8f9af w4=cf6c75 w8=a55e66
broadcast_upstream         fp16 w1=c84249 w2=5c12ee w3=f99779 w4=77b595 w8=398453
broadcast_upstream         fp32 w1=25122c w2=9a3c82 w3=548c1f w4=c6e582 w8=47fc4c
broadcast_upstream         fp64 w1=c8e5bb w2=543c9e w3=655f30 w4=e6f5e0 w8=61316f
class_major                bf16 w1=97229c w2=f03d0f w3=eeaa37 w4=66bc73 w8=3baa73
class_major                fp16 w1=e582ca w2=09ab9d w3=bc2d54 w4=f15911 w8=9e2abf
class_major                fp32 w1=c217b6 w2=26e02b w3=eae2c5 w4=3db343 w8=aaed8e
class_major                fp64 w1=74c750 w2=4e9af4 w3=818118 w4=4b9503 w8=e582ce
class_weight               bf16 w1=bc4105 w2=e469c3 w3=339abe w4=3a2c9e w8=2396a2
class_weight               fp16 w1=570165 w2=63fa27 w3=3196d2 w4=3ba1d5 w8=53da94
class_weight               fp32 w1=0fedc1 w2=6043bc w3=9181e4 w4=c11827 w8=8ac36d
class_weight               fp64 w1=176187 w2=9ddfa0 w3=e080d0 w4=3cdd8f w8=af4010
class_weight_ignored       bf16 w1=fda18f w2=abf288 w3=cff3b8 w4=41b8d2 w8=96d6ac
class_weight_ignored       fp16 w1=6a63f6 w2=ec99f5 w3=888bcb w4=e19cd1 w8=bf95e4
class_weight_ignored       fp32 w1=c9d65d w2=a8dc03 w3=c4166f w4=b3112f w8=9470c0
class_weight_ignored       fp64 w1=17c21a w2=63ffb2 w3=fd5b68 w4=6ded65 w8=518431
class_weight_mean          bf16 w1=94e444 w2=7cebd1 w3=9b8b9d w4=8a4b25 w8=e82d62
class_weight_mean          fp16 w1=c2cf07 w2=25a9e6 w3=85897d w4=414cc0 w8=86bfe0
class_weight_mean          fp32 w1=3893d7 w2=e074d7 w3=b4467c w4=747170 w8=d68af1
class_weight_mean          fp64 w1=6f559e w2=d25980 w3=572627 w4=2e984b w8=ca331f
class_weight_smoothing     bf16 w1=c5ee51 w2=1840c0 w3=733b9c w4=ca33bd w8=266c53
class_weight_smoothing     fp16 w1=b219ed w2=d94e8e w3=6393a0 w4=ded605 w8=691de5
class_weight_smoothing     fp32 w1=a625b0 w2=230d68 w3=cbb88f w4=78bfb4 w8=0170be
class_weight_smoothing     fp64 w1=182f2c w2=6d2cdd w3=3330dc w4=0a9bb3 w8=f57294
classic                    bf16 w1=7870bb w1of2=c0a054 w1of3=44acaf w1of4=240353 w1of8=f2dfe3 w2=fc2c11 w2of4=578ba3 w2of4s=578ba3 w2of8=b2812f w2of8s=b2812f w3=3b4085 w4=041c52 w4of8=886e9b w4of8s=886e9b w8=61b8e6
classic                    fp16 w1=2c7cad w1of2=614acd w1of3=d84755 w1of4=249d60 w1of8=d757b0 w2=106395 w2of4=d2e3f1 w2of4s=d2e3f1 w2of8=517f30 w2of8s=517f30 w3=8703c3 w4=afe64b w4of8=4155db w4of8s=4155db w8=ed9f0e
classic                    fp32 w1=913832 w1of2=46b2ed w1of3=907209 w1of4=6fe7fd w1of8=7651ea w2=20e97a w2of4=991208 w2of4s=991208 w2of8=97fa35 w2of8s=97fa35 w3=bf16fc w4=2a3cab w4of8=d557c9 w4of8s=d557c9 w8=f4547a
classic                    fp64 w1=9c81db w1of2=972367 w1of3=d48ba0 w1of4=69c1f0 w1of8=0ea2e5 w2=797539 w2of4=112ae3 w2of4s=112ae3 w2of8=344cbf w2of8s=344cbf w3=0ed59e w4=05850d w4of8=836646 w4of8s=836646 w8=221239
distant_maxima             bf16 w1=4938b2 w2=4931e0 w3=2f0fb0 w4=5e879f w8=ce961b
distant_maxima             fp16 w1=33c3cc w2=08c2ea w3=e5a956 w4=f07ea9 w8=349bd9
distant_maxima             fp32 w1=9675a7 w2=1f4a2f w3=e26fd4 w4=a6871c w8=4c3cd3
distant_maxima             fp64 w1=fa3706 w2=04c3e3 w3=fd60c7 w4=ca1d86 w8=03cf31
edge_peak                  bf16 w1=751220 w2=9c2bf5 w3=c01618 w4=98731a w8=c8078c
edge_peak                  fp16 w1=fc9293 w2=efae58 w3=ed7d31 w4=f598a3 w8=125c24
edge_peak                  fp32 w1=cd815d w2=088015 w3=a7a720 w4=30fa38 w8=eb0af6
edge_peak                  fp64 w1=25cb23 w2=ea7522 w3=2e5800 w4=29c1e2 w8=4e8e15
edge_targets               bf16 w1=c5247f w2=79f41a w3=c88245 w4=6835a7 w8=e74786
edge_targets               fp16 w1=d2ee89 w2=44b51a w3=8ec647 w4=bd8cdd w8=a8aaa3
edge_targets               fp32 w1=03d7e6 w2=784c7b w3=b5c349 w4=b8d11e w8=b762b6
edge_targets               fp64 w1=403f98 w2=bb74ef w3=c5d859 w4=484837 w8=9f7811
empty_first                bf16 w2=3ea303 w3=5d3a89 w4=ca36dd w8=d514c9
empty_first                fp16 w2=71ece2 w3=9accd9 w4=999d03 w8=a77921
empty_first                fp32 w2=973d8f w3=b45336 w4=50651c w8=09546e
empty_first                fp64 w2=b9e8b9 w3=31a418 w4=6390f3 w8=524049
empty_last                 bf16 w2=9207ac w3=99093f w4=6d6519 w8=6f561a
empty_last                 fp16 w2=049e2c w3=2078ed w4=3a6f59 w8=0d960a
empty_last                 fp32 w2=d44b6e w3=ce396d w4=de451e w8=3e6a67
empty_last                 fp64 w2=cda4c9 w3=71451f w4=74b30d w8=36b820
every_option               bf16 w1=28ce61 w1of2=82734e w1of3=6643fc w1of4=9e493e w1of8=b2d348 w2=620882 w2of4=18a51f w2of4s=18a51f w2of8=c3dbd7 w2of8s=c3dbd7 w3=630162 w4=d68c83 w4of8=a2f3ea w4of8s=a2f3ea w8=7afc25
every_option               fp16 w1=ecd4c0 w1of2=8b088d w1of3=cea315 w1of4=4c4e2c w1of8=76d8cc w2=a333df w2of4=c4ad55 w2of4s=c4ad55 w2of8=f42a28 w2of8s=f42a28 w3=e48e53 w4=0d94e1 w4of8=2b0810 w4of8s=2b0810 w8=60b6b4
every_option               fp32 w1=8e6842 w1of2=114161 w1of3=023e23 w1of4=9fb4ef w1of8=24e73a w2=c7e1f6 w2of4=6cdc17 w2of4s=6cdc17 w2of8=3d64f8 w2of8s=3d64f8 w3=2ab48a w4=ff1d9e w4of8=6929cf w4of8s=6929cf w8=915118
every_option               fp64 w1=96200d w1of2=ae2ba3 w1of3=69fd18 w1of4=f2d5ff w1of8=5e700b w2=ce7ce3 w2of4=5519d3 w2of4s=5519d3 w2of8=5aeabe w2of8s=5aeabe w3=7997e3 w4=f18c46 w4of8=f47b3d w4of8s=f47b3d w8=d90705
first_rank_targets         bf16 w1=1b51f6 w2=98fd05 w3=305235 w4=674872 w8=7d2fb0
first_rank_targets         fp16 w1=26b68f w2=bb342a w3=138899 w4=5a94ea w8=0173ba
first_rank_targets         fp32 w1=e66a89 w2=c30c60 w3=04e8f1 w4=614f07 w8=b6d268
first_rank_targets         fp64 w1=d7c4eb w2=c5c168 w3=7c0d37 w4=f9ed5b w8=a2c989
flat                       bf16 w1=533cf4 w2=93dbd4 w3=eaf8fd w4=d17ea3 w8=13e09f
flat                       fp16 w1=0fbf13 w2=12016f w3=d578cb w4=b5567e w8=0693ab
flat                       fp32 w1=3954c6 w2=83e84a w3=ad6547 w4=16b9c7 w8=7ac74a
flat                       fp64 w1=54ea85 w2=24d675 w3=5d2ddd w4=fe1caf w8=56bc9e
flat_tail                  bf16 w1=c3fdee w2=2f9041 w3=103197 w4=9160cf w8=d671dd
flat_tail                  fp16 w1=a57deb w2=9c6335 w3=1c0952 w4=455d6d w8=137824
flat_tail                  fp32 w1=f5cb61 w2=69e150 w3=f50c2d w4=8bac5e w8=9e0760
flat_tail                  fp64 w1=d60848 w2=9d4997 w3=370d61 w4=6ce5bf w8=87cbb9
frozen                     bf16 w1=fe4c4f w2=060fc9 w3=060f6a w4=f3c318 w8=54bfa9
frozen                     fp16 w1=01bf93 w2=6905f5 w3=5ce43e w4=090aa5 w8=240559
frozen                     fp32 w1=e6fc0b w2=5243b3 w3=9e85be w4=562bfd w8=491189
frozen                     fp64 w1=120643 w2=7178d7 w3=5d49c7 w4=2b269e w8=25f8fb
ignored                    bf16 w1=11163c w2=7a11aa w3=fae3ff w4=06c937 w8=feaf71
ignored                    fp16 w1=b8171f w2=9833fa w3=7aa7e5 w4=9a9f13 w8=b49437
ignored                    fp32 w1=2ff836 w2=f362f7 w3=180a42 w4=676ed1 w8=1aa2d2
ignored                    fp64 w1=198eae w2=fa04eb w3=6e5410 w4=360a8c w8=fcbc06
ignored_all                bf16 w1=03a94c w2=672dde w3=9755b4 w4=19c0c8 w8=03b4e1
ignored_all                fp16 w1=24c991 w2=db4a3d w3=8f2af6 w4=0a8a5d w8=a093c5
ignored_all                fp32 w1=3ef6f9 w2=887131 w3=b936e9 w4=3ed7f5 w8=bda7be
ignored_all                fp64 w1=197cd9 w2=ac53ec w3=f99b00 w4=537bd4 w8=8faa03
ignored_all_sum            bf16 w1=9b7854 w2=82a63f w3=16dec5 w4=cb4cde w8=53ae68
ignored_all_sum            fp16 w1=299081 w2=b136d9 w3=3a76e5 w4=1a5cc6 w8=ec9f46
ignored_all_sum            fp32 w1=77f213 w2=6f3a6e w3=c5cb0c w4=48f7d4 w8=b59d90
ignored_all_sum            fp64 w1=357aa9 w2=27e938 w3=8ba3a7 w4=75f050 w8=693c53
ignored_class_0            bf16 w1=72d10b w2=61707c w3=b073dc w4=8be08d w8=a993b4
ignored_class_0            fp16 w1=6bbbb6 w2=071a83 w3=0ab436 w4=11f13f w8=bce8bf
ignored_class_0            fp32 w1=81533a w2=1f215e w3=bea10e w4=6f80e3 w8=f1cc93
ignored_class_0            fp64 w1=f304c5 w2=890452 w3=f11a7a w4=76366b w8=7cc64b
ignored_class_7            bf16 w1=174ba6 w2=5bd56f w3=4e0ed6 w4=fa3913 w8=df43e3
ignored_class_7            fp16 w1=a84d37 w2=a86c0c w3=dc72cb w4=c85a43 w8=db89dc
ignored_class_7            fp32 w1=a0f4cf w2=5a1d9e w3=7c9ca9 w4=d0252a w8=304ac0
ignored_class_7            fp64 w1=bdb366 w2=658197 w3=e261c8 w4=8aa39b w8=360ecc
ignored_half               bf16 w1=8baf6a w2=0d702b w3=b43442 w4=13534e w8=b15aac
ignored_half               fp16 w1=29601f w2=a90d09 w3=24d4cd w4=3c3570 w8=94348e
ignored_half               fp32 w1=6958bd w2=68ed24 w3=fbe607 w4=4ea149 w8=944880
ignored_half               fp64 w1=a98a5e w2=cc77e8 w3=9af5a2 w4=12202d w8=22ed97
ignored_mean               bf16 w1=4b95f0 w2=df634c w3=147fef w4=3fb9f9 w8=38370d
ignored_mean               fp16 w1=ff520f w2=e18f00 w3=acb61b w4=3113a4 w8=3d307f
ignored_mean               fp32 w1=1f4982 w2=d2b9b6 w3=694afc w4=f94845 w8=318c2d
ignored_mean               fp64 w1=1d587e w2=b3442c w3=9e9d35 w4=c3b1db w8=d6e267
ignored_past_the_end       bf16 w1=3e6b23 w2=c62fa5 w3=edbc8a w4=47bf76 w8=7b1c44
ignored_past_the_end       fp16 w1=cf18ae w2=3675ac w3=d6c1e5 w4=4b2df5 w8=79f320
ignored_past_the_end       fp32 w1=64f364 w2=78faac w3=40ab82 w4=a3767c w8=302a89
ignored_past_the_end       fp64 w1=db2a91 w2=b5768c w3=3d4882 w4=5d2869 w8=e89032
ignored_sum                bf16 w1=4d1d55 w2=ee943b w3=0fc541 w4=5a3ce5 w8=c71744
ignored_sum                fp16 w1=10ca0f w2=664c11 w3=e27a50 w4=8c826e w8=1a95db
ignored_sum                fp32 w1=266b8d w2=f93bee w3=c52245 w4=0aba12 w8=ce6264
ignored_sum                fp64 w1=b8e489 w2=a1709c w3=764215 w4=6165e5 w8=30be79
int32_targets              bf16 w1=0c8d67 w2=5f6b08 w3=9d5dcf w4=5197d4 w8=997883
int32_targets              fp16 w1=e62fc7 w2=f6fe60 w3=887435 w4=afb702 w8=22c41d
int32_targets              fp32 w1=65a7cb w2=e83b8c w3=dabc9e w4=30f585 w8=c2116e
int32_targets              fp64 w1=ad3407 w2=d71a3a w3=5353f7 w4=111c6e w8=28ce89
last_rank_targets          bf16 w1=f03233 w2=2c80f1 w3=27725f w4=380b1e w8=ee0a13
last_rank_targets          fp16 w1=fd3bd9 w2=89cdc7 w3=b5c1ae w4=7411a8 w8=a7250d
last_rank_targets          fp32 w1=bb664d w2=57da6c w3=7f0892 w4=de1597 w8=42ce1b
last_rank_targets          fp64 w1=d10cf3 w2=d82543 w3=49a1a0 w4=c157c7 w8=b70d85
logits_2d                  bf16 w1=f5aa44 w2=3ae6f9 w3=a93149 w4=350427 w8=aafba2
logits_2d                  fp16 w1=5e9eea w2=d9d697 w3=fad7aa w4=621f11 w8=60d91a
logits_2d                  fp32 w1=4965e9 w2=e67e2e w3=953564 w4=c84457 w8=123877
logits_2d                  fp64 w1=8984f3 w2=81b54b w3=6680a7 w4=0f243f w8=07bbb6
logits_4d                  bf16 w1=b3c695 w2=115061 w3=560782 w4=63f845 w8=c203e0
logits_4d                  fp16 w1=010693 w2=25d243 w3=5870a9 w4=47b415 w8=552976
logits_4d                  fp32 w1=6d547b w2=2756bc w3=1d5bc5 w4=a27aff w8=173d82
logits_4d                  fp64 w1=c3f4b4 w2=54e414 w3=afc759 w4=bc7e7a w8=bbd238
losing_targets             bf16 w1=4adceb w2=5af056 w3=a9eb77 w4=343fd4 w8=3243c4
losing_targets             fp16 w1=a2541b w2=fe2897 w3=3952d4 w4=11614f w8=3bb261
losing_targets             fp32 w1=849d02 w2=abca6a w3=4e2102 w4=9e6223 w8=9e9959
losing_targets             fp64 w1=a6d3a2 w2=b52977 w3=8737c5 w4=7f3c1e w8=c52e87
loss_scale                 bf16 w1=e3fda2 w2=d33544 w3=598f2a w4=68bc32 w8=d8e23b
loss_scale                 fp16 w1=6fd49f w2=0c5f5f w3=5cd5ea w4=2025dc w8=d91c26
loss_scale                 fp32 w1=7caace w2=0945e3 w3=b108d9 w4=320d2f w8=3601fd
loss_scale                 fp64 w1=1034e0 w2=079b04 w3=b8078a w4=2933f4 w8=741f73
lowest_columns             bf16 w1=6b01a5 w2=6e50c6 w3=3819c6 w4=64934f w8=98848a
lowest_columns             fp16 w1=b04880 w2=b369cf w3=721674 w4=0d52d5 w8=cc2a6d
lowest_columns             fp32 w1=cf72fa w2=a14e79 w3=1ac6e5 w4=58a9b1 w8=e06b35
lowest_columns             fp64 w1=28dbab w2=0a802f w3=558d94 w4=b668d8 w8=ffeefc
many_tokens                bf16 w1=111dc8 w2=f883ff w3=f2e88d w4=060b27 w8=7ff558
many_tokens                fp16 w1=60f880 w2=af1c9c w3=5c8695 w4=c6f6cd w8=16144d
many_tokens                fp32 w1=185b62 w2=ed94e5 w3=6a10d4 w4=050ba1 w8=509774
many_tokens                fp64 w1=c38e13 w2=146c24 w3=2ee7ed w4=00b968 w8=f5fd54
many_tokens_mean           bf16 w1=05194b w2=39d8ea w3=c34501 w4=97ea05 w8=8c4100
many_tokens_mean           fp16 w1=2c776f w2=addd0f w3=80f134 w4=bc6ebd w8=fb5392
many_tokens_mean           fp32 w1=da5c77 w2=7b99a0 w3=725be0 w4=fde7b1 w8=3a1d2a
many_tokens_mean           fp64 w1=c3f7e3 w2=dd5136 w3=eb6c2f w4=51faf3 w8=fa988b
masked_blocks              bf16 w1=6ee8b8 w2=dfe85e w3=c1d144 w4=4fe23d w8=4228ec
masked_blocks              fp16 w1=6e5d84 w2=b80b8d w3=ba2677 w4=a0b973 w8=b48554
masked_blocks              fp32 w1=cc432c w2=e5e8e2 w3=6946ab w4=a31e98 w8=659a43
masked_blocks              fp64 w1=ce31a8 w2=8f2cf7 w3=d1c28b w4=4378fe w8=33925d
masked_columns             bf16 w1=56a51b w2=96b26b w3=35aa4f w4=d7dad8 w8=66122d
masked_columns             fp16 w1=f6de85 w2=2ad0cf w3=702ee4 w4=2537d0 w8=e9036c
masked_columns             fp32 w1=c72379 w2=b30f8e w3=7418cc w4=b964ef w8=419719
masked_columns             fp64 w1=0006cc w2=edb5e9 w3=72725f w4=911169 w8=30b655
masked_shard               bf16 w1=38eb95 w2=8252c2 w3=e756aa w4=446ce2 w8=950f25
masked_shard               fp16 w1=0ae498 w2=dd7ddf w3=f93f67 w4=7f2cb5 w8=95b013
masked_shard               fp32 w1=486966 w2=b378eb w3=16cb60 w4=328407 w8=8d6b36
masked_shard               fp64 w1=f56d26 w2=dade3b w3=65a665 w4=def38a w8=1a237b
masked_shard_far_down      bf16 w1=93b4f9 w2=ce6a74 w3=781998 w4=a0d20c w8=bd5403
masked_shard_far_down      fp16 w1=85895b w2=226e74 w3=d9e184 w4=f005ec w8=7d9f7b
masked_shard_far_down      fp32 w1=9987f6 w2=6906ea w3=1a81ab w4=cc28f3 w8=7caa14
masked_shard_far_down      fp64 w1=f98d6e w2=3bf8af w3=7f5b3a w4=3a482f w8=70b60b
mean                       bf16 w1=32d4bd w2=fb1268 w3=7bc4b0 w4=156e8f w8=42f89c
mean                       fp16 w1=66cf68 w2=ec0c8c w3=a6e226 w4=1f3dfa w8=468c17
mean                       fp32 w1=4fe38e w2=12dccb w3=e08552 w4=23c674 w8=202983
mean                       fp64 w1=d40c85 w2=e1b6e9 w3=a185ac w4=747c06 w8=4e7466
mixed_00                   bf16 w1=b6f4a8 w2=e48a07 w3=0d449f w4=27bc4f w8=73416c
mixed_00                   fp16 w1=06f4a1 w2=005514 w3=841c71 w4=4b2754 w8=96b78e
mixed_00                   fp32 w1=10116a w2=f37391 w3=a4797b w4=96ceb8 w8=48b3c7
mixed_00                   fp64 w1=17284c w2=93be5e w3=359a9c w4=86c156 w8=dddf34
mixed_01                   bf16 w1=795816 w2=34d522 w3=a2e152 w4=5b0e5f w8=ce12d2
mixed_01                   fp16 w1=06761a w2=b916dc w3=70aa5d w4=d9cde6 w8=62c993
mixed_01                   fp32 w1=0702d7 w2=b5891c w3=6cbe10 w4=275521 w8=de75cf
mixed_01                   fp64 w1=a4e689 w2=c73abb w3=5c9bd0 w4=a36922 w8=f87276
mixed_02                   bf16 w1=a6b425 w2=56eeae w3=c3b5a7 w4=24eb22 w8=0edb4e
mixed_02                   fp16 w1=d36168 w2=72bff5 w3=68bd18 w4=5b5510 w8=bd8aea
mixed_02                   fp32 w1=b32051 w2=0ec58a w3=ad2e6e w4=63dd72 w8=00f593
mixed_02                   fp64 w1=e29849 w2=2479d3 w3=a15401 w4=446537 w8=8bc713
mixed_03                   bf16 w1=3d3708 w2=962b14 w3=6b9880 w4=ee39a4 w8=6b1a1a
mixed_03                   fp16 w1=4a5ec4 w2=2a91ca w3=183b5a w4=35cb58 w8=8741d8
mixed_03                   fp32 w1=67df80 w2=b93921 w3=3badad w4=89e733 w8=b77dcd
mixed_03                   fp64 w1=4d0a14 w2=1ce882 w3=5c5c3b w4=a9bc6c w8=88af34
mixed_04                   bf16 w1=1ba27c w2=84f3a4 w3=0e547e w4=40bad9 w8=e4044d
mixed_04                   fp16 w1=0c1117 w2=d4f6f9 w3=4380ed w4=d475a2 w8=3e263b
mixed_04                   fp32 w1=fd09aa w2=b38555 w3=9da081 w4=f50ad9 w8=1e5ff0
mixed_04                   fp64 w1=c8d112 w2=7c1566 w3=522dba w4=fec300 w8=58b0db
mixed_05                   bf16 w1=87b191 w2=8ab939 w3=5dae78 w4=efd88f w8=02f42a
mixed_05                   fp16 w1=46acbb w2=1626c7 w3=57c154 w4=ab72f9 w8=18737f
mixed_05                   fp32 w1=286952 w2=72f4e1 w3=b0ce3a w4=d23e30 w8=7c8f37
mixed_05                   fp64 w1=cc366f w2=6b6fda w3=6c3f95 w4=44a865 w8=eab7fd
mixed_06                   bf16 w1=b68e3a w2=a227e0 w3=c6e5c9 w4=272510 w8=2b903e
mixed_06                   fp16 w1=e094ba w2=bd5c1a w3=ce7eb6 w4=ca4405 w8=93aafb
mixed_06                   fp32 w1=0be68c w2=878064 w3=72646c w4=04dabc w8=21d6da
mixed_06                   fp64 w1=9c64f7 w2=fe784f w3=111fa0 w4=470f78 w8=117403
mixed_07                   bf16 w1=d37831 w2=09d7bd w3=e28fa7 w4=770987 w8=734fc4
mixed_07                   fp16 w1=fe4fdb w2=92af41 w3=0e93e4 w4=dc315d w8=c451c4
mixed_07                   fp32 w1=795c4c w2=23c6a9 w3=6aab6b w4=45f1b6 w8=7c4e4c
mixed_07                   fp64 w1=21699a w2=8e2910 w3=8acad9 w4=3e2a4e w8=8f8c54
mixed_08                   bf16 w1=2e44cf w2=a19440 w3=dfe192 w4=555c2a w8=df1f74
mixed_08                   fp16 w1=76587d w2=c0d616 w3=642b42 w4=d8b9a0 w8=db6150
mixed_08                   fp32 w1=849137 w2=601de8 w3=4ad9a2 w4=34d16e w8=8cba1b
mixed_08                   fp64 w1=e66832 w2=1b7d77 w3=417618 w4=7b8079 w8=3f728e
mixed_09                   bf16 w1=61b662 w2=5e021d w3=c8163b w4=2b78a4 w8=de7e56
mixed_09                   fp16 w1=a03d19 w2=9602fe w3=fede98 w4=602a19 w8=f645a1
mixed_09                   fp32 w1=4b7d07 w2=f33ec4 w3=3d4706 w4=65cc03 w8=f2dd86
mixed_09                   fp64 w1=e0a8f9 w2=33b005 w3=eb53e3 w4=ff3b47 w8=45ea54
mixed_10                   bf16 w1=5737b2 w2=648743 w3=33b699 w4=fa1223 w8=a7d661
mixed_10                   fp16 w1=f62d75 w2=30ac7f w3=e976c7 w4=e6cc3c w8=4bf8aa
mixed_10                   fp32 w1=e5a023 w2=64d1ff w3=b33418 w4=c9e630 w8=665105
mixed_10                   fp64 w1=91c145 w2=1f7c6b w3=505060 w4=67cceb w8=938db5
mixed_11                   bf16 w1=3f2361 w2=1763ce w3=638730 w4=355185 w8=0a5004
mixed_11                   fp16 w1=b45067 w2=0f30da w3=9f564e w4=d677ef w8=028dd6
mixed_11                   fp32 w1=df3dc3 w2=a6d9c5 w3=1d59d2 w4=a7c221 w8=a1cff4
mixed_11                   fp64 w1=92365c w2=81a9a9 w3=74e7d2 w4=d4e876 w8=4664ba
mixed_12                   bf16 w1=25e507 w2=1cff13 w3=859ccb w4=cb4757 w8=855909
mixed_12                   fp16 w1=19386c w2=e701ff w3=573958 w4=53bcd5 w8=06861b
mixed_12                   fp32 w1=3f2eb4 w2=a925b8 w3=cbe35b w4=8a92db w8=2b7e30
mixed_12                   fp64 w1=0ee7f1 w2=a8b600 w3=3eaab9 w4=0653df w8=1e2ece
mixed_13                   bf16 w1=938e34 w2=fece60 w3=f1d98c w4=be3749 w8=7236a6
mixed_13                   fp16 w1=37cfb6 w2=0e3a87 w3=b78bd4 w4=a4df31 w8=8c1506
mixed_13                   fp32 w1=4b3f73 w2=3c77cf w3=31b91c w4=ffed31 w8=5fe701
mixed_13                   fp64 w1=1c82c9 w2=712959 w3=2820f8 w4=a33e66 w8=ddbbb0
mixed_14                   bf16 w1=549bb1 w2=62e97f w3=9a610b w4=faf943 w8=a1235a
mixed_14                   fp16 w1=b7370e w2=32079f w3=3a2a31 w4=a66777 w8=6a64f2
mixed_14                   fp32 w1=e00f29 w2=4a7919 w3=bf0925 w4=543858 w8=d09394
mixed_14                   fp64 w1=211fe3 w2=967a62 w3=cef696 w4=8356f6 w8=15671e
mixed_15                   bf16 w1=e02b7a w2=6abdda w3=82cf12 w4=0b45f6 w8=e3821f
mixed_15                   fp16 w1=89ffdd w2=9bf56d w3=880e5d w4=135888 w8=5b6205
mixed_15                   fp32 w1=cae502 w2=bb3c6e w3=418683 w4=99b9d5 w8=340855
mixed_15                   fp64 w1=924408 w2=9c35a0 w3=f07e4f w4=29d4f2 w8=8d2c93
mixed_16                   bf16 w1=a6db48 w2=a587ce w3=986dff w4=9cdc49 w8=084a67
mixed_16                   fp16 w1=4adeb8 w2=19d7c2 w3=7b1bff w4=3ef641 w8=eafcb4
mixed_16                   fp32 w1=7cc11a w2=80d2a7 w3=e79085 w4=7bd54b w8=caa429
mixed_16                   fp64 w1=3b6803 w2=ba8d74 w3=e7f742 w4=da5747 w8=61bc64
mixed_17                   bf16 w1=c93a73 w2=e8e8e5 w3=9ec5d3 w4=89e637 w8=edd8ec
mixed_17                   fp16 w1=21b875 w2=53eb6b w3=021561 w4=bf6c84 w8=bbfec0
mixed_17                   fp32 w1=281b09 w2=3bb1dc w3=1e7e99 w4=ce9a84 w8=d5a5fd
mixed_17                   fp64 w1=789c41 w2=0131f1 w3=6f18c3 w4=38de59 w8=3332f9
mixed_18                   bf16 w1=c6fad5 w2=36f4db w3=06c38d w4=138164 w8=575add
mixed_18                   fp16 w1=454007 w2=8c5e09 w3=ea9fec w4=3858d3 w8=e23103
mixed_18                   fp32 w1=a287be w2=6b386a w3=0dc7ae w4=2b75cb w8=0ed2ef
mixed_18                   fp64 w1=00e837 w2=ca4cb7 w3=48f547 w4=246924 w8=473241
mixed_19                   bf16 w1=4f1ee3 w2=0fbe6f w3=dd7301 w4=bca843 w8=40832f
mixed_19                   fp16 w1=da7dc3 w2=0bd3e7 w3=c89249 w4=dc006d w8=f90e69
mixed_19                   fp32 w1=fa601f w2=2dc108 w3=4c8f75 w4=ba3791 w8=4f33c3
mixed_19                   fp64 w1=86023c w2=ac14a2 w3=adaa37 w4=8db1b5 w8=2d358f
mixed_20                   bf16 w1=48f6b6 w2=a21353 w3=8d34f9 w4=7a371f w8=9fab14
mixed_20                   fp16 w1=612fab w2=dab5ad w3=9ba330 w4=7d841a w8=96a17d
mixed_20                   fp32 w1=3a356b w2=c60241 w3=0f3073 w4=1f1f3d w8=f314dc
mixed_20                   fp64 w1=4bda84 w2=a1e710 w3=1415b4 w4=e270f2 w8=a079f0
mixed_21                   bf16 w1=445b93 w2=6d893a w3=5766a9 w4=4c41b8 w8=2bb480
mixed_21                   fp16 w1=a879a6 w2=328572 w3=2e1ae9 w4=97793d w8=f3787b
mixed_21                   fp32 w1=c2df26 w2=df69b8 w3=308d2c w4=380aad w8=392d80
mixed_21                   fp64 w1=7bec48 w2=d777ea w3=dacb9e w4=cd1f24 w8=cb2479
mixed_22                   bf16 w1=d91a10 w2=beac17 w3=320c32 w4=3cd236 w8=5cec2d
mixed_22                   fp16 w1=731ad6 w2=46c18c w3=d049b2 w4=ce8bf9 w8=65377e
mixed_22                   fp32 w1=8516d3 w2=7e9225 w3=81d8f3 w4=4e9368 w8=d4ba89
mixed_22                   fp64 w1=049f2b w2=7f5234 w3=157591 w4=168902 w8=dfe20a
mixed_23                   bf16 w1=2d2e7a w2=8b69df w3=a2b9df w4=349b62 w8=89b619
mixed_23                   fp16 w1=7b5959 w2=c88022 w3=3cd9a2 w4=e63ee5 w8=fa39e0
mixed_23                   fp32 w1=d170ac w2=3574b2 w3=d02141 w4=d3c886 w8=16eb9a
mixed_23                   fp64 w1=bd13b6 w2=3d538f w3=0d4889 w4=53bd44 w8=97ca44
mixed_24                   bf16 w1=fb441c w2=97a26b w3=b64322 w4=df0e2d w8=8e7fae
mixed_24                   fp16 w1=e592ca w2=914932 w3=b76509 w4=8de854 w8=5f4f6a
mixed_24                   fp32 w1=43468d w2=76d132 w3=d318fa w4=5cba52 w8=9a7d25
mixed_24                   fp64 w1=f32dbb w2=dd37c6 w3=2acb70 w4=c676ed w8=4f72d1
mixed_25                   bf16 w1=38af13 w2=941db7 w3=0716ce w4=836b76 w8=7836d7
mixed_25                   fp16 w1=9c4da8 w2=6aed6e w3=28d0a7 w4=853e56 w8=1ec4ab
mixed_25                   fp32 w1=1ca9a9 w2=524085 w3=799497 w4=775228 w8=29bba5
mixed_25                   fp64 w1=98f048 w2=a7aa19 w3=d3f97b w4=dae360 w8=c528be
mixed_26                   bf16 w1=98edfd w2=344ba9 w3=cfc158 w4=00bf2f w8=e34839
mixed_26                   fp16 w1=9af1d0 w2=57b629 w3=8a2783 w4=f0167b w8=ce092a
mixed_26                   fp32 w1=f40c51 w2=30096e w3=356740 w4=34004e w8=94ad20
mixed_26                   fp64 w1=1363fb w2=851679 w3=76f60e w4=442eac w8=6c1e38
mixed_27                   bf16 w1=cb75c1 w2=6fac1f w3=6392c5 w4=38729d w8=d96aa5
mixed_27                   fp16 w1=777932 w2=8e2e4c w3=40aebf w4=0a7089 w8=911269
mixed_27                   fp32 w1=5503e7 w2=906970 w3=6ac28e w4=913f19 w8=cf2c00
mixed_27                   fp64 w1=e18526 w2=085c65 w3=78b141 w4=80f416 w8=e0d7e6
mixed_28                   bf16 w1=ddd8af w2=abc6ca w3=f63bf8 w4=79c0ad w8=1f1560
mixed_28                   fp16 w1=6eb62c w2=b065d6 w3=c0651a w4=4d9cc7 w8=57a1ae
mixed_28                   fp32 w1=362ac7 w2=cd9475 w3=92515f w4=4bbfb4 w8=5af0eb
mixed_28                   fp64 w1=dc2c19 w2=f8b46b w3=63bf4c w4=b7399d w8=aacab4
mixed_29                   bf16 w1=94c4f8 w2=ed8d46 w3=13a891 w4=5299d3 w8=c0f4d5
mixed_29                   fp16 w1=c8afcf w2=0a1501 w3=aa0271 w4=27b549 w8=0ef48b
mixed_29                   fp32 w1=1ed718 w2=e4bfa2 w3=352288 w4=b89b88 w8=03f8da
mixed_29                   fp64 w1=8e59e6 w2=8a69b6 w3=eed97c w4=98f121 w8=27cd4e
mixed_30                   bf16 w1=07868d w2=3c2724 w3=fac12f w4=43836f w8=6ea7fa
mixed_30                   fp16 w1=a86a04 w2=a72435 w3=cf0934 w4=66febb w8=857583
mixed_30                   fp32 w1=69fb82 w2=c85f6a w3=f37f5a w4=618251 w8=ca7119
mixed_30                   fp64 w1=63afea w2=1dacb4 w3=1da5e7 w4=4c037f w8=d09676
mixed_31                   bf16 w1=493e56 w2=8b0b26 w3=4f906e w4=717257 w8=e82a24
mixed_31                   fp16 w1=f6ed6c w2=44aa2b w3=2b6a15 w4=460ac7 w8=38e8fa
mixed_31                   fp32 w1=661a46 w2=64ddae w3=49b877 w4=a9f4b1 w8=d72a2e
mixed_31                   fp64 w1=f726af w2=6c6f72 w3=21ec15 w4=564a2a w8=8df08a
mixed_32                   bf16 w1=c340f1 w2=aea4ed w3=aa58a8 w4=35ffd7 w8=1cd7ae
mixed_32                   fp16 w1=3ee00e w2=8d3300 w3=5e199c w4=137fca w8=59253b
mixed_32                   fp32 w1=af9c21 w2=fd2622 w3=7bdd64 w4=5b02e4 w8=6a3aff
mixed_32                   fp64 w1=8a9738 w2=51c0e8 w3=5a2167 w4=a16a47 w8=81a0c0
mixed_33                   bf16 w1=d027dc w2=5cf005 w3=d072a8 w4=4953c6 w8=2589f6
mixed_33                   fp16 w1=10c547 w2=eb55ac w3=8d57d8 w4=97310f w8=aa7486
mixed_33                   fp32 w1=211c8b w2=4b553f w3=27d863 w4=3e8dee w8=847875
mixed_33                   fp64 w1=5719d2 w2=5b9fc9 w3=c933de w4=7f99e1 w8=9654f4
mixed_34                   bf16 w1=03ac0f w2=6850da w3=728207 w4=81a8a5 w8=90b57d
mixed_34                   fp16 w1=03b17a w2=fc57c6 w3=48cbb9 w4=6273bb w8=f5aab2
mixed_34                   fp32 w1=a509b6 w2=aeb6d7 w3=6f5176 w4=5474b1 w8=107670
mixed_34                   fp64 w1=c0c1aa w2=646ae0 w3=fecace w4=c44aa5 w8=8fdaad
mixed_35                   bf16 w1=97a457 w2=9b83c5 w3=eb5d40 w4=23eaa5 w8=222058
mixed_35                   fp16 w1=6b1c8a w2=0569e6 w3=e6b9a3 w4=d6ab3a w8=4f105a
mixed_35                   fp32 w1=5427cc w2=6cde67 w3=8f6788 w4=0d0beb w8=25d5f6
mixed_35                   fp64 w1=d30a62 w2=3641cc w3=0bf6a1 w4=97e1a8 w8=aee48b
mixed_36                   bf16 w1=457e34 w2=706451 w3=af88bd w4=68eb67 w8=ea6ca4
mixed_36                   fp16 w1=620075 w2=355c11 w3=9336e9 w4=70c2b5 w8=62848f
mixed_36                   fp32 w1=8639a5 w2=28dee5 w3=14bfc0 w4=be0dbc w8=bcd1e6
mixed_36                   fp64 w1=7a0b93 w2=b7303f w3=8ae7f3 w4=66d8db w8=9714d0
mixed_37                   bf16 w1=1c4cd5 w2=eef713 w3=5cf767 w4=c88bf2 w8=23135b
mixed_37                   fp16 w1=e489de w2=5d2513 w3=989d6c w4=ca826d w8=730d0c
mixed_37                   fp32 w1=de4388 w2=bf1d91 w3=f1e9ed w4=6ea973 w8=c41088
mixed_37                   fp64 w1=3be15d w2=237f09 w3=b94aac w4=df7114 w8=982c14
mixed_38                   bf16 w1=3cf69e w2=e6f9b0 w3=9e38f9 w4=b01473 w8=541486
mixed_38                   fp16 w1=6865fb w2=4873cf w3=d6e97a w4=fc3c3c w8=71e784
mixed_38                   fp32 w1=b73a55 w2=b29e04 w3=95d568 w4=a9a91a w8=04b02c
mixed_38                   fp64 w1=59c0ec w2=7b4f0b w3=a2dd72 w4=46ae75 w8=9f0c68
mixed_39                   bf16 w1=5ce741 w2=66ea74 w3=02b8c8 w4=84d513 w8=54ee91
mixed_39                   fp16 w1=a8ba5a w2=70bb2c w3=7e36a3 w4=a8c202 w8=1a737e
mixed_39                   fp32 w1=2b4507 w2=eb06e4 w3=fb0432 w4=666423 w8=8e315e
mixed_39                   fp64 w1=c9652a w2=ee9e3b w3=2f7701 w4=750b1b w8=5ae48f
mixed_40                   bf16 w1=a5ed60 w2=a64586 w3=4cc73a w4=3d1400 w8=10e624
mixed_40                   fp16 w1=576589 w2=2c6776 w3=522b2b w4=9a07f9 w8=6044cb
mixed_40                   fp32 w1=d420e2 w2=6b4b52 w3=445b59 w4=662866 w8=288129
mixed_40                   fp64 w1=d2f01d w2=e3dbda w3=84cf2f w4=ac83b3 w8=c36d7b
mixed_41                   bf16 w1=27e0b1 w2=3b3e5f w3=97bdc6 w4=7f092d w8=4d20e6
mixed_41                   fp16 w1=d9a9af w2=c22322 w3=00167f w4=c3042f w8=632174
mixed_41                   fp32 w1=a0a6bc w2=0697ee w3=65ef26 w4=e9432c w8=c3b1e2
mixed_41                   fp64 w1=512fb0 w2=8a4c5f w3=268574 w4=229a99 w8=26dbfa
mixed_42                   bf16 w1=78e238 w2=56e0b0 w3=58f97c w4=85a5cb w8=9041a3
mixed_42                   fp16 w1=da9518 w2=3c5e70 w3=d10577 w4=aaf640 w8=b9229d
mixed_42                   fp32 w1=9f203e w2=e589ab w3=de3213 w4=0775af w8=a24a5a
mixed_42                   fp64 w1=c9f371 w2=7597c7 w3=28e214 w4=aefa01 w8=109c6c
mixed_43                   bf16 w1=a5a019 w2=c41ee8 w3=2e028f w4=429cf2 w8=faf5ed
mixed_43                   fp16 w1=66bceb w2=b29162 w3=acec3f w4=326fc9 w8=a53f3a
mixed_43                   fp32 w1=d0249b w2=60aa0a w3=0c486d w4=52273d w8=653b16
mixed_43                   fp64 w1=eb27cb w2=9a3a79 w3=878a99 w4=4a3dc3 w8=3e7395
no_grad                    bf16 w1=335c34 w2=bb79b1 w3=1f2340 w4=1e69b0 w8=03c7d4
no_grad                    fp16 w1=59f678 w2=7f06ba w3=bc0d75 w4=7e4f2a w8=2fb482
no_grad                    fp32 w1=157495 w2=478dcf w3=27f8a9 w4=e7abb9 w8=d7234c
no_grad                    fp64 w1=b64dbc w2=994cdf w3=0bf964 w4=792c29 w8=345689
no_tokens                  bf16 w1=787e66 w2=32558f w3=bf7677 w4=426273 w8=7bf607
no_tokens                  fp16 w1=2d8ece w2=662cc5 w3=348ffa w4=ec1bcd w8=e03efa
no_tokens                  fp32 w1=d48f14 w2=50189b w3=9b52fa w4=886f74 w8=874b8e
no_tokens                  fp64 w1=c94f69 w2=cb44e5 w3=bbc032 w4=1bb494 w8=18df3c
offset_down                bf16 w1=d62ee2 w2=d48196 w3=302d80 w4=9ea969 w8=877bc5
offset_down                fp16 w1=8adfe2 w2=54983d w3=8443c5 w4=9474b8 w8=1ca5ea
offset_down                fp32 w1=f4bbfd w2=fd607f w3=813c1d w4=b76fb0 w8=340343
offset_down                fp64 w1=0447cb w2=b42798 w3=d1e656 w4=b83e11 w8=04896b
offset_up                  bf16 w1=26b739 w2=55afcc w3=40fa75 w4=4fa077 w8=f30370
offset_up                  fp16 w1=8833a0 w2=117208 w3=61c58b w4=417691 w8=3eef0c
offset_up                  fp32 w1=fb15a7 w2=7af755 w3=b44fe4 w4=1a9621 w8=1ffd4e
offset_up                  fp64 w1=194224 w2=b13f87 w3=52737d w4=290a48 w8=65c24e
one_class_per_rank         bf16 w1=103e95 w2=ff2a5a w3=e0134c w4=6f49f5 w8=ea53a2
one_class_per_rank         fp16 w1=10f477 w2=5861a6 w3=b981c9 w4=9865d5 w8=365efe
one_class_per_rank         fp32 w1=6db992 w2=ec4029 w3=fdceb0 w4=2eda7e w8=17a1a3
one_class_per_rank         fp64 w1=0aff40 w2=bbe50c w3=82bfdd w4=095aa6 w8=0b5a7d
one_token                  bf16 w1=9d1aed w2=27b1c4 w3=296ecd w4=12d462 w8=a901c2
one_token                  fp16 w1=6bc648 w2=3d1ec1 w3=b79366 w4=916255 w8=836738
one_token                  fp32 w1=21abc5 w2=6b6730 w3=4ff745 w4=69d68d w8=6585a7
one_token                  fp64 w1=c5e4e9 w2=a87d3d w3=a2ff00 w4=8d00e3 w8=2eebb4
options_off                bf16 w1=367e3a w2=0d6c8b w3=04a911 w4=ee0851 w8=c94bb1
options_off                fp16 w1=1ff0ec w2=69683e w3=efc247 w4=0b6117 w8=837a78
options_off                fp32 w1=6e9873 w2=22ea53 w3=987018 w4=b82666 w8=889d3d
options_off                fp64 w1=4d2046 w2=63cb79 w3=e724b7 w4=fda1ff w8=c841ce
padded                     bf16 w1=4823a5 w2=73678e w3=6eb25e w4=33e201 w8=320a2f
padded                     fp16 w1=110d83 w2=7fabfe w3=cf1a5c w4=6cda0e w8=f64b5a
padded                     fp32 w1=a0c4ed w2=a06b40 w3=8c2322 w4=6a979e w8=fad66e
padded                     fp64 w1=b6024c w2=0d9583 w3=ff0796 w4=545c2c w8=b5d4fa
padded_far_down            bf16 w1=69a85a w2=ccad8e w3=6710d7 w4=061ef3 w8=c70542
padded_far_down            fp16 w1=fcf246 w2=6ba5bf w3=8efc4d w4=ecdeec w8=d4b40c
padded_far_down            fp32 w1=d6f2e4 w2=11e10c w3=65eb40 w4=24e523 w8=20a5d3
padded_far_down            fp64 w1=b777f5 w2=432e4d w3=ad3e62 w4=cb6797 w8=7e81d5
padded_shard               bf16 w2=1d9738 w3=d5f43a w4=2c14c4 w8=0e4949
padded_shard               fp16 w2=80d284 w3=4a57da w4=be09e9 w8=3388d0
padded_shard               fp32 w2=caa43a w3=23378b w4=f1e54a w8=bf2df7
padded_shard               fp64 w2=4ee22e w3=4b93a7 w4=aec5fa w8=adfa89
padded_smoothing           bf16 w1=06488a w2=5fa0ae w3=6dd685 w4=925ba5 w8=466d60
padded_smoothing           fp16 w1=8ee5d6 w2=79aa82 w3=facd09 w4=465c1e w8=4f4785
padded_smoothing           fp32 w1=bc1e58 w2=5a093b w3=e4fa81 w4=26e20b w8=8fe226
padded_smoothing           fp64 w1=a0608a w2=6da864 w3=98aae0 w4=14247c w8=59f511
padded_softcap             bf16 w1=0c28ee w2=838afd w3=3f2b91 w4=c1f0c8 w8=74bec0
padded_softcap             fp16 w1=709a73 w2=612a25 w3=628b0d w4=251aa4 w8=8873b4
padded_softcap             fp32 w1=747148 w2=51bf2d w3=f7a574 w4=632545 w8=d0ae5e
padded_softcap             fp64 w1=bca37b w2=e49b46 w3=3b2729 w4=2702c4 w8=e032bf
per_token                  bf16 w1=564736 w1of2=28b020 w1of3=e46b05 w1of4=9db893 w1of8=a094bb w2=0f509c w2of4=6b37d2 w2of4s=6b37d2 w2of8=0229d6 w2of8s=0229d6 w3=450fc1 w4=d7710e w4of8=d02a80 w4of8s=d02a80 w8=96d067
per_token                  fp16 w1=f6fe7f w1of2=8e4a54 w1of3=e731a9 w1of4=2b6954 w1of8=32af14 w2=87f5c6 w2of4=0ba38b w2of4s=0ba38b w2of8=f1342a w2of8s=f1342a w3=410249 w4=2e5231 w4of8=7bc63f w4of8s=7bc63f w8=f19b4f
per_token                  fp32 w1=b9c4a4 w1of2=6d11d7 w1of3=b055c1 w1of4=153704 w1of8=9062ce w2=48a5cf w2of4=2937b1 w2of4s=2937b1 w2of8=d8ff96 w2of8s=d8ff96 w3=213365 w4=63a17b w4of8=e0b2a7 w4of8s=e0b2a7 w8=6841d9
per_token                  fp64 w1=efa361 w1of2=198aef w1of3=c158cb w1of4=4a7c62 w1of8=fa4574 w2=ad6432 w2of4=c1e78d w2of4s=c1e78d w2of8=c98082 w2of8s=c98082 w3=7bfe49 w4=1e92e8 w4of8=44770e w4of8s=44770e w8=1444e9
reuse                      bf16 w1=667141 w2=5ff721 w3=250907 w4=e9268d w8=86b724
reuse                      fp16 w1=725345 w2=39851b w3=0ee151 w4=636fa6 w8=6c8620
reuse                      fp32 w1=ab233c w2=cdd186 w3=556726 w4=4629c8 w8=e03f4a
reuse                      fp64 w1=69a21f w2=78d125 w3=419503 w4=a2814e w8=368bed
reuse_options              bf16 w1=c5ccdc w2=7018de w3=9f326d w4=dbbe80 w8=9d6f73
reuse_options              fp16 w1=7f2a14 w2=475dd6 w3=3bf962 w4=00f61a w8=9b495a
reuse_options              fp32 w1=932511 w2=4a805b w3=78602c w4=d6ae5d w8=1e64b7
reuse_options              fp64 w1=55e34b w2=3a68d6 w3=2b7015 w4=cda2ca w8=081456
rising                     bf16 w1=658117 w2=193c85 w3=596d42 w4=e95a0e w8=197224
rising                     fp16 w1=4b3be9 w2=75a1c2 w3=d56085 w4=46d8ea w8=487012
rising                     fp32 w1=6ee269 w2=7bc38f w3=793a89 w4=8ea942 w8=0b0b10
rising                     fp64 w1=de74a0 w2=3fb837 w3=1caae8 w4=5b2bed w8=300304
row_broadcast_upstream     bf16 w1=df6c4b w2=9027cb w3=d3ae6a w4=044c2f w8=52c061
row_broadcast_upstream     fp16 w1=969ba4 w2=d87c0d w3=29ec58 w4=446a67 w8=2ef239
row_broadcast_upstream     fp32 w1=7aefb7 w2=2f1a42 w3=9248a3 w4=acdbbb w8=1c4b8e
row_broadcast_upstream     fp64 w1=c3ec1e w2=705b9e w3=8717ee w4=ddd4a3 w8=13b9ad
scale_1000                 bf16 w1=cb61b3 w2=c65e65 w3=4c85ba w4=34273d w8=45b24a
scale_1000                 fp16 w1=5813d2 w2=6123b7 w3=072084 w4=c919e9 w8=a9ad3b
scale_1000                 fp32 w1=a2b607 w2=d151ca w3=4e5dca w4=92b991 w8=c2aba1
scale_1000                 fp64 w1=8490b3 w2=ff1de9 w3=68ab2c w4=04825b w8=60139e
scale_30                   bf16 w1=d3dedd w2=a9cd53 w3=7189ad w4=85638b w8=ef28cf
scale_30                   fp16 w1=ccbe9e w2=a8b70e w3=4217ad w4=91d8e0 w8=ca7b7c
scale_30                   fp32 w1=9d956d w2=4597c9 w3=f93f95 w4=b6c15e w8=aa970b
scale_30                   fp64 w1=d25925 w2=5920f9 w3=1f7307 w4=3e463a w8=4efe76
scale_max                  bf16 w1=d4f12f w2=59d168 w3=7f7183 w4=f8808e w8=3a9b92
scale_max                  fp16 w1=e0fe7b w2=f624d6 w3=47f075 w4=8d5ebf w8=4a3914
scale_max                  fp32 w1=94c0db w2=8186c6 w3=b8da13 w4=1fed10 w8=a23062
scale_max                  fp64 w1=d6b9a0 w2=ea2e76 w3=5adb74 w4=781cd3 w8=2a7382
shifted                    bf16 w1=a2cc78 w2=6653a6 w3=75dee2 w4=f7e742 w8=985e0c
shifted                    fp16 w1=a7ae75 w2=e8c40c w3=1d7710 w4=0d517b w8=67ca87
shifted                    fp32 w1=300e9d w2=c55ffe w3=43b254 w4=d22399 w8=bff956
shifted                    fp64 w1=3febdc w2=1fe02b w3=238e35 w4=9178ad w8=641f02
sliced                     bf16 w1=663bf3 w2=3f26b4 w3=4b6af3 w4=364e45 w8=d24649
sliced                     fp16 w1=afa8bd w2=acfc74 w3=106d81 w4=544ab3 w8=4947ea
sliced                     fp32 w1=28f39c w2=9c8908 w3=5bcaa3 w4=9ea500 w8=ace806
sliced                     fp64 w1=bbf58d w2=cd7b3c w3=55ce3b w4=81e204 w8=a6252c
smoothing                  bf16 w1=8a13e3 w2=9a0e67 w3=416453 w4=a2a25d w8=6da700
smoothing                  fp16 w1=361eb7 w2=414a7e w3=638c59 w4=8fb8c3 w8=11f6fc
smoothing                  fp32 w1=7553e6 w2=5b91ea w3=beebd5 w4=0ad742 w8=b7f2de
smoothing                  fp64 w1=9e1a5e w2=d149d2 w3=67ea66 w4=475678 w8=a41ec3
smoothing_1000             bf16 w1=95bf88 w2=82645b w3=3de645 w4=285215 w8=387178
smoothing_1000             fp16 w1=8d6b7b w2=4d0a4b w3=00073c w4=d28473 w8=96e6c3
smoothing_1000             fp32 w1=603c64 w2=6b8834 w3=e62994 w4=bb2bd9 w8=349e20
smoothing_1000             fp64 w1=9d5c5a w2=4a1980 w3=705a2f w4=e3fa96 w8=f430e7
smoothing_heavy            bf16 w1=5b391f w2=f09b42 w3=54f0cc w4=e2c5c6 w8=8e33e4
smoothing_heavy            fp16 w1=d14c0d w2=ce05b7 w3=b455cf w4=6e0725 w8=b509a6
smoothing_heavy            fp32 w1=8f4beb w2=2d1a69 w3=5e16cc w4=52e6ba w8=da9f8f
smoothing_heavy            fp64 w1=ae9d1f w2=87f457 w3=388159 w4=58e5f7 w8=604294
smoothing_ignored          bf16 w1=e53360 w2=b36d00 w3=aa73dc w4=68d65b w8=bbfc93
smoothing_ignored          fp16 w1=ceed6e w2=60bb52 w3=5fa721 w4=6ae341 w8=0d9ef0
smoothing_ignored          fp32 w1=69f67c w2=051b17 w3=40fb49 w4=d23900 w8=b4fc68
smoothing_ignored          fp64 w1=5526fd w2=ea821c w3=1a7bad w4=db5ebc w8=afc245
smoothing_underflow        bf16 w1=f05881 w2=608cf5 w3=47703e w4=e00c47 w8=da7434
smoothing_underflow        fp16 w1=0140df w2=04d8a7 w3=c777f8 w4=91dd07 w8=164fa8
smoothing_underflow        fp32 w1=7ed5b6 w2=ed945a w3=cc4427 w4=ebd89a w8=ac7c79
smoothing_underflow        fp64 w1=25f291 w2=5ae534 w3=f7ef59 w4=82b819 w8=88dd77
softcap                    bf16 w1=4003c7 w2=4e1dd8 w3=d3594e w4=c7a54a w8=554f25
softcap                    fp16 w1=e1120d w2=8bc2e4 w3=96ad12 w4=be309b w8=014e17
softcap                    fp32 w1=e83540 w2=5517a8 w3=6c6657 w4=658174 w8=506a8e
softcap                    fp64 w1=45e84a w2=132b8c w3=4da410 w4=fd4ddd w8=1184f2
softcap_far_down           bf16 w1=734034 w2=b2107c w3=568715 w4=1e6db3 w8=2f50ac
softcap_far_down           fp16 w1=c14932 w2=8c8635 w3=33ac06 w4=e82c76 w8=7f8f72
softcap_far_down           fp32 w1=eeb0d5 w2=cc1834 w3=7b752d w4=e7873f w8=081bf8
softcap_far_down           fp64 w1=6951e9 w2=4b63ae w3=ec0f2e w4=730489 w8=076cb3
square                     bf16 w1=5fab76 w2=19066f w3=8b0842 w4=6fff7e w8=e0cd55
square                     fp16 w1=f48075 w2=211aab w3=045b35 w4=d489cf w8=1956f5
square                     fp32 w1=82bc20 w2=59c65e w3=225485 w4=ae10ab w8=faa4c7
square                     fp64 w1=abb2f9 w2=775246 w3=594c28 w4=980f90 w8=b2a99e
stepped                    bf16 w1=1503a5 w2=0ebe95 w3=49b5ad w4=bc0888 w8=b9b8d3
stepped                    fp16 w1=4bd103 w2=69fc7e w3=401609 w4=c047c4 w8=b5a352
stepped                    fp32 w1=e25aed w2=b9d0e8 w3=0f6eff w4=2026a9 w8=3926a6
stepped                    fp64 w1=637b93 w2=be4f56 w3=aec775 w4=7026f5 w8=c59e6e
stepped_targets            bf16 w1=44823c w2=9ae304 w3=12b222 w4=14f66f w8=f5e9b7
stepped_targets            fp16 w1=ce9c46 w2=169932 w3=a51c44 w4=9cebe0 w8=3fc489
stepped_targets            fp32 w1=9bd484 w2=ee95a5 w3=cc53be w4=499028 w8=fd5941
stepped_targets            fp64 w1=fa29a9 w2=133052 w3=b0f8ec w4=4cb2dc w8=1ce7d1
sum                        bf16 w1=5b04a5 w2=7d8e3e w3=6e2dc9 w4=324997 w8=a38211
sum                        fp16 w1=8df384 w2=9845b5 w3=c83d5a w4=24001a w8=8687e3
sum                        fp32 w1=ed1f7a w2=6fe36f w3=609479 w4=6d9566 w8=7c75d6
sum                        fp64 w1=3d58d4 w2=fe76a5 w3=4276c9 w4=eee9fb w8=a111ef
temperature                bf16 w1=a49285 w2=bf00c4 w3=3a5f6c w4=0aba5a w8=879142
temperature                fp16 w1=9973d0 w2=01f7f2 w3=e60b18 w4=19211a w8=c211c5
temperature                fp32 w1=c2a12e w2=cbaf98 w3=0d599a w4=e47ebf w8=25d555
temperature                fp64 w1=89916b w2=82b031 w3=66b899 w4=25151a w8=486f3f
temperature_hot            bf16 w1=1daae8 w2=48d6fb w3=daeed5 w4=bb0bf8 w8=13fe46
temperature_hot            fp16 w1=582c7c w2=34d1a2 w3=e68d19 w4=28f314 w8=c413d4
temperature_hot            fp32 w1=fc73da w2=3e5a7d w3=902bfd w4=5ea0f6 w8=70aa5d
temperature_hot            fp64 w1=d052e1 w2=c0f849 w3=ffdbbb w4=7d4b72 w8=320abb
ties                       bf16 w1=1ae717 w2=347414 w3=f7dd6a w4=a72394 w8=d8066c
ties                       fp16 w1=23aabb w2=07559a w3=15c1dc w4=80e816 w8=6a78f2
ties                       fp32 w1=b41650 w2=d9f1ff w3=40ff18 w4=9b1ab7 w8=99050a
ties                       fp64 w1=e37723 w2=30d659 w3=b3d401 w4=864927 w8=0d2ba4
tiny_upstream              bf16 w1=5d1ac2 w2=686b01 w3=f044b9 w4=6c4084 w8=5ba260
tiny_upstream              fp16 w1=14f8ac w2=d1c740 w3=0bb5a1 w4=3d304b w8=27602a
tiny_upstream              fp32 w1=d0a5c0 w2=f91ce2 w3=28db4a w4=e93e50 w8=19f40d
tiny_upstream              fp64 w1=5bcd4d w2=3dfd6a w3=ba588e w4=d51a65 w8=f773b7
token_temperature          bf16 w1=ae87e0 w2=9fe63e w3=3453b1 w4=23cd02 w8=793aa6
token_temperature          fp16 w1=555505 w2=5fa573 w3=65798b w4=54ad46 w8=2d935a
token_temperature          fp32 w1=f012af w2=fcdb06 w3=111e8f w4=8a8633 w8=a27f26
token_temperature          fp64 w1=883186 w2=c19655 w3=d2cbdb w4=a56199 w8=a4a2cb
tokens_66000               bf16 w1=05aa8d w2=b4dee4 w3=d83d56 w4=8d81b3 w8=475929
tokens_66000               fp16 w1=49767e w2=c7a672 w3=6bd7f5 w4=94ed64 w8=06dc59
tokens_66000               fp32 w1=00a382 w2=032635 w3=ca8219 w4=0b5713 w8=6cc24b
tokens_66000               fp64 w1=b71857 w2=c66b67 w3=e1c7d5 w4=5eb3a6 w8=d091c9
transposed                 bf16 w1=deba35 w2=8794fc w3=f86be3 w4=9a7553 w8=c84caf
transposed                 fp16 w1=85b0a1 w2=703975 w3=23395a w4=d4b39f w8=eee27c
transposed                 fp32 w1=4b1cac w2=050caa w3=890cb6 w4=14ee8f w8=0280d2
transposed                 fp64 w1=fa08cc w2=5ac082 w3=a6a38d w4=99b005 w8=b607f5
transposed_targets         bf16 w1=8ce560 w2=f702f0 w3=ce2ed0 w4=ec4b82 w8=7a786a
transposed_targets         fp16 w1=a1027d w2=e4499d w3=c3a289 w4=abed04 w8=1af0c8
transposed_targets         fp32 w1=94cd1c w2=73b9ac w3=51493e w4=477dfd w8=f65ae6
transposed_targets         fp64 w1=dbfc86 w2=c40455 w3=bfa59f w4=c892f9 w8=3d48d4
transposed_upstream        bf16 w1=315f17 w2=bc2824 w3=6b37d6 w4=12b62a w8=552ec7
transposed_upstream        fp16 w1=c0b88e w2=4e3cd6 w3=bb35b7 w4=5a6801 w8=deae45
transposed_upstream        fp32 w1=24a905 w2=387318 w3=5d0138 w4=18e5d9 w8=06a35a
transposed_upstream        fp64 w1=1ba22a w2=7e7b30 w3=cf7f9a w4=d5d23a w8=24cf06
unaligned                  bf16 w1=0c5595 w2=445240 w3=e5fefc w4=a8edb5 w8=aadb51
unaligned                  fp16 w1=83cfbb w2=1c3645 w3=d9b221 w4=e408b6 w8=e36f24
unaligned                  fp32 w1=581d3d w2=2e9f7b w3=b37a93 w4=eb1eca w8=ce87fe
unaligned                  fp64 w1=381ebf w2=524e06 w3=5a5f40 w4=fc788d w8=677da5
uneven                     bf16 w2=6df6dc w3=4863b5 w4=fa81ef w8=10a573
uneven                     fp16 w2=cf5456 w3=3bfb4c w4=a463ec w8=72a748
uneven                     fp32 w2=f52861 w3=039eee w4=96db9a w8=31a719
uneven                     fp64 w2=19cd93 w3=87544f w4=f2f0b3 w8=d9d173
uneven_options             bf16 w2=0541d4 w3=ea02ff w4=a491c4 w8=a93054
uneven_options             fp16 w2=fd3910 w3=14cf0a w4=9c706c w8=8763be
uneven_options             fp32 w2=57340b w3=837187 w4=be12c3 w8=97cee1
uneven_options             fp64 w2=54ceed w3=b8c4cb w4=01506c w8=673d4b
unit_scale                 bf16 w1=4993aa w2=728c4b w3=b045ce w4=aa3869 w8=9b1e06
unit_scale                 fp16 w1=6d2b5f w2=d75aeb w3=3bd5a5 w4=cc89d8 w8=998489
unit_scale                 fp32 w1=cdde00 w2=f038af w3=fe7f48 w4=b9cafd w8=4f7071
unit_scale                 fp64 w1=868a54 w2=196051 w3=886774 w4=dfe85d w8=f49018
vocab_128256_flat          bf16 w1=e40ec1 w2=849d7a w3=742cb2 w4=146c7d w8=6670e7
vocab_128256_flat          fp16 w1=248ca8 w2=429161 w3=26dcba w4=d5ecf8 w8=cdd112
vocab_128256_flat          fp32 w1=db71f0 w2=c638b9 w3=e6ab56 w4=16fdc0 w8=2f0810
vocab_128256_flat          fp64 w1=e66430 w2=6097af w3=d4f57f w4=d686ba w8=bb71ff
vocab_128256_flat_tail     bf16 w1=7675e2 w2=faf05f w3=8450f0 w4=b8d694 w8=4644c9
vocab_128256_flat_tail     fp16 w1=4eab1b w2=73eda0 w3=00a72b w4=af1757 w8=6a0632
vocab_128256_flat_tail     fp32 w1=5d9a01 w2=7a229f w3=5090c3 w4=005e15 w8=998319
vocab_128256_flat_tail     fp64 w1=a14963 w2=ef9f4b w3=1f14b9 w4=e4a5ce w8=4861ad
vocab_151936_masked        bf16 w1=87e536 w2=f6623c w3=ecd7c4 w4=591328 w8=4dfe46
vocab_151936_masked        fp16 w1=bbbc6b w2=42af7a w3=974ec0 w4=d7ef59 w8=3ecf74
vocab_151936_masked        fp32 w1=3c125a w2=3cb216 w3=54bae7 w4=fc9bbd w8=ae5de6
vocab_151936_masked        fp64 w1=395b46 w2=0e73b7 w3=ce55fd w4=04d4e4 w8=e932a2
vocab_262144               bf16 w1=c1b1b5 w2=b4482d w3=27fde9 w4=c3421c w8=7e1596
vocab_262144               fp16 w1=220233 w2=f674a0 w3=b653f6 w4=a058f3 w8=80eea6
vocab_262144               fp32 w1=c82e21 w2=3edc56 w3=735e05 w4=90fdc3 w8=8a275c
vocab_262144               fp64 w1=231990 w2=ef6d93 w3=121451 w4=b545b9 w8=cdf030
vocab_32000                bf16 w1=b02fdc w2=f8644b w3=c8f860 w4=db4941 w8=6fe4f9
vocab_32000                fp16 w1=ec87ef w2=ebba5c w3=2992b3 w4=718329 w8=ac46da
vocab_32000                fp32 w1=0e287f w2=a0a692 w3=f10109 w4=9454b5 w8=54d5af
vocab_32000                fp64 w1=01bf56 w2=1a7b00 w3=2a3da3 w4=547a17 w8=d25ea8
vocab_32000_smoothing      bf16 w1=f04617 w2=6584c9 w3=a8a716 w4=3ff048 w8=66479c
vocab_32000_smoothing      fp16 w1=4d2b6c w2=39158a w3=5d9dea w4=c83540 w8=909a89
vocab_32000_smoothing      fp32 w1=b58468 w2=514125 w3=6f5654 w4=b78ed5 w8=edb6ee
vocab_32000_smoothing      fp64 w1=fdf2e0 w2=ed6b5c w3=fbf0ed w4=608bfc w8=c54780
vocab_50257                bf16 w1=320719 w2=7cf899 w3=0c3fdf w4=83038d w8=442980
vocab_50257                fp16 w1=24852d w2=188972 w3=9ba548 w4=ed92e1 w8=b23301
vocab_50257                fp32 w1=308bcd w2=2ed169 w3=9fd739 w4=59ea9b w8=27a253
vocab_50257                fp64 w1=a84200 w2=a0733a w3=f34297 w4=6d924c w8=356fa9
vocab_50257_padded         bf16 w1=121084 w2=0528db w3=0fcaed w4=7f2fee w8=e6de02
vocab_50257_padded         fp16 w1=e93491 w2=2c64eb w3=3574d6 w4=39ee5a w8=a93803
vocab_50257_padded         fp32 w1=f8153e w2=5e38b2 w3=4ba0ce w4=2f7f9a w8=e16997
vocab_50257_padded         fp64 w1=3d82dc w2=2522ac w3=58badb w4=5295e6 w8=b8f217
vocab_50257_uneven         bf16 w2=964464 w3=13839a w4=9fddf8 w8=b545f3
vocab_50257_uneven         fp16 w2=0a2cd1 w3=da4d7b w4=646eb1 w8=0b5736
vocab_50257_uneven         fp32 w2=65cbfb w3=9a4f5f w4=e1e9ca w8=0a32de
vocab_50257_uneven         fp64 w2=6106c3 w3=80842c w4=9fad80 w8=c102ad
width_1023                 bf16 w1=b81fb4 w2=bcb98c w3=99bea8 w4=b0514d w8=b13b49
width_1023                 fp16 w1=c062cc w2=d815ea w3=d10898 w4=24c6df w8=829114
width_1023                 fp32 w1=88deba w2=ccbbb3 w3=0b3322 w4=562d4b w8=7184e1
width_1023                 fp64 w1=33ac91 w2=d983c7 w3=f4b36d w4=0b169c w8=89488f
width_127                  bf16 w1=f33dfd w2=a8c745 w3=20525b w4=224b91 w8=cdc6a3
width_127                  fp16 w1=fd1be1 w2=f81417 w3=71dc38 w4=253ad5 w8=c67524
width_127                  fp32 w1=9767ee w2=ad68ca w3=53e164 w4=edaae4 w8=c6e71d
width_127                  fp64 w1=660312 w2=656760 w3=4614bb w4=b62285 w8=2e9b5b
width_129                  bf16 w1=2c6dc1 w2=a2f397 w3=651374 w4=baabef w8=a67a10
width_129                  fp16 w1=a9f475 w2=c2803e w3=8f90da w4=91fffd w8=716649
width_129                  fp32 w1=b46231 w2=aa826b w3=5124f7 w4=5aa08c w8=f66aa7
width_129                  fp64 w1=bf6a97 w2=26d09f w3=9b0fd9 w4=d7c41c w8=d00859
width_4097                 bf16 w1=6429f2 w2=8bd8ff w3=b319ca w4=dd9ef0 w8=935571
width_4097                 fp16 w1=faf3fa w2=ab929e w3=dfa91d w4=f1cf54 w8=8da35e
width_4097                 fp32 w1=bd39fa w2=0ae68d w3=5d80b9 w4=2cb203 w8=fcc7be
width_4097                 fp64 w1=5cdd39 w2=a7369a w3=61cfbb w4=d403a7 w8=f3c7e7
width_64                   bf16 w1=efa303 w2=f46548 w3=7be856 w4=ef554a w8=2b544d
width_64                   fp16 w1=bcfc86 w2=2bcc89 w3=16d4d5 w4=d43bb4 w8=7889cf
width_64                   fp32 w1=eca635 w2=f5e2b5 w3=8a9639 w4=fb76b0 w8=3e0fa2
width_64                   fp64 w1=f43247 w2=7240ca w3=5918d7 w4=d898df w8=fc6da2
winning_targets            bf16 w1=75a211 w2=092fb2 w3=f7a799 w4=86fd8c w8=c90c1a
winning_targets            fp16 w1=e078fc w2=efc09b w3=d74072 w4=46d7de w8=36a75c
winning_targets            fp32 w1=6d6388 w2=997dba w3=da00fd w4=a4f625 w8=ded9b2
winning_targets            fp64 w1=1b7935 w2=68f9f4 w3=99ee61 w4=b3bd80 w8=009c01
z_loss                     bf16 w1=aad2ee w2=238aaf w3=8a00ae w4=568543 w8=487bba
z_loss                     fp16 w1=7799c3 w2=810078 w3=b5633c w4=c41c93 w8=212970
z_loss                     fp32 w1=18a870 w2=4ea00e w3=757f3d w4=35fa6a w8=df902a
z_loss                     fp64 w1=a462e2 w2=c03937 w3=1b2e29 w4=5862be w8=cdedf2
z_loss_ignored             bf16 w1=a7aec6 w2=3ca1dc w3=24d303 w4=7d87dc w8=726122
z_loss_ignored             fp16 w1=1bb498 w2=0eb24c w3=2fac8a w4=d4b732 w8=f65d2b
z_loss_ignored             fp32 w1=a7ae98 w2=40ddc8 w3=8481e7 w4=dd093f w8=212f90
z_loss_ignored             fp64 w1=0bc3e7 w2=a431d1 w3=44ad24 w4=a25db7 w8=05d3d3
""",
    )


def test_the_linear_inputs_stay():
    assert_expected_inline(
        tables.hashes("linear"),
        """\
accumulation               bf16 w1=5d680a w2=9a770d w3=1cad06 w4=360818 w8=c3c245
accumulation               fp16 w1=60bbba w2=34b034 w3=8b2547 w4=ed4026 w8=8832da
accumulation               fp32 w1=93612b w2=36ab4e w3=596f3e w4=ec3f83 w8=a7f605
accumulation               fp64 w1=818cc1 w2=f08b7f w3=946950 w4=7fa307 w8=75c014
all_negative               bf16 w1=423548 w2=ba2959 w3=eb9ea5 w4=e97ed8 w8=ecffbd
all_negative               fp16 w1=8026ba w2=eaac3b w3=0f7a53 w4=71a844 w8=2ca385
all_negative               fp32 w1=cf4691 w2=8e2835 w3=f24dac w4=78fc20 w8=21e36b
all_negative               fp64 w1=25c413 w2=8678cd w3=cc08f9 w4=eec2fe w8=31ecb2
autocast                   bf16 w1=3727b2 w2=7482ac w3=3355b7 w4=c8658b w8=659b0c
autocast                   fp16 w1=0cc782 w2=df7f82 w3=bf9c3a w4=acd7e3 w8=a23117
autocast                   fp32 w1=42d64b w2=e27dfb w3=81dab0 w4=5c62dc w8=bb5f33
autocast                   fp64 w1=6181fe w2=4bbb14 w3=e95ad2 w4=fc113c w8=2e1346
bad_target_2_32            bf16 w1=68350a w2=e48370 w3=61a1a4 w4=4f5524 w8=59253f
bad_target_2_32            fp16 w1=8597b8 w2=7db2f6 w3=77c9b0 w4=6e8e65 w8=4f3f7a
bad_target_2_32            fp32 w1=09c5ed w2=13fb70 w3=11a865 w4=0ce6ae w8=3415d2
bad_target_2_32            fp64 w1=5a1937 w2=b0b6cb w3=090fb8 w4=9e12fe w8=556dde
bad_target_at_the_end      bf16 w1=68ff36 w2=448e99 w3=167cb3 w4=fd413d w8=528562
bad_target_at_the_end      fp16 w1=c73a3b w2=04197d w3=fadd1c w4=01001e w8=3f6630
bad_target_at_the_end      fp32 w1=1dedff w2=ecc480 w3=d98476 w4=b37277 w8=070e3f
bad_target_at_the_end      fp64 w1=49675b w2=5b55e2 w3=6c9e73 w4=07ceff w8=d6dbe3
bad_target_in_padding      bf16 w1=415e41 w2=c010c3 w3=5ab1fe w4=cf24f5 w8=d23f26
bad_target_in_padding      fp16 w1=457132 w2=ed2a42 w3=651cab w4=93b1bd w8=2eb379
bad_target_in_padding      fp32 w1=75e64f w2=f5ef81 w3=1709cb w4=2a58bc w8=a1606a
bad_target_in_padding      fp64 w1=93c184 w2=ac9652 w3=2a1a8c w4=cd405e w8=78306e
bad_target_mean            bf16 w1=e34094 w2=f453e4 w3=8e37b9 w4=e01692 w8=b5e5f9
bad_target_mean            fp16 w1=f06171 w2=058322 w3=1a81b2 w4=97c634 w8=f4819f
bad_target_mean            fp32 w1=c7fed5 w2=955f9e w3=bb0b67 w4=f37d9b w8=b08f2d
bad_target_mean            fp64 w1=9fd752 w2=9f9297 w3=8e658d w4=dd6ca0 w8=40313e
bad_target_minus_100       bf16 w1=d4fa9d w2=bb8e9f w3=fd965e w4=2e4867 w8=deb80c
bad_target_minus_100       fp16 w1=5dcad5 w2=076088 w3=b932b2 w4=ebe5e4 w8=c9fdd1
bad_target_minus_100       fp32 w1=a6ff20 w2=94bafe w3=c41a18 w4=85f498 w8=f00794
bad_target_minus_100       fp64 w1=0b978b w2=8a3fa3 w3=4f4683 w4=f4f6e4 w8=587aa9
bad_target_negative        bf16 w1=65c74c w2=e51817 w3=e9d8f4 w4=2c44e8 w8=0bb1a1
bad_target_negative        fp16 w1=ec788c w2=81a04e w3=c0abfb w4=8feb74 w8=91df09
bad_target_negative        fp32 w1=ca7e2f w2=f6524a w3=60c94a w4=459e2f w8=752977
bad_target_negative        fp64 w1=3321d0 w2=72ccd2 w3=c046a3 w4=d1722d w8=4762e3
bias                       bf16 w1=b4986b w2=f8e0a8 w3=5d7da5 w4=cebfe4 w8=945333
bias                       fp16 w1=a1e38b w2=6b9b02 w3=2c89da w4=7d3aea w8=a6d1e6
bias                       fp32 w1=edae2d w2=4c1ba6 w3=43b6b4 w4=ac5514 w8=eacc27
bias                       fp64 w1=13ab78 w2=7646b0 w3=eef40d w4=883716 w8=a73c9a
broadcast_upstream         bf16 w1=f91e0d w2=d01b4d w3=175595 w4=928dcb w8=11f12f
broadcast_upstream         fp16 w1=aa3cea w2=12e5ea w3=d93592 w4=6ae69d w8=710e1e
broadcast_upstream         fp32 w1=0d05bc w2=19c144 w3=484a32 w4=7319db w8=91c845
broadcast_upstream         fp64 w1=2f21ed w2=559033 w3=ac044b w4=1db816 w8=278299
class_major                bf16 w1=ce1813 w2=c4ab35 w3=266fe2 w4=49b001 w8=d17a9d
class_major                fp16 w1=2f6140 w2=0d169b w3=489640 w4=071205 w8=c070a4
class_major                fp32 w1=cd1ff6 w2=aaa981 w3=36dd2f w4=e32c75 w8=0c1c90
class_major                fp64 w1=d6f9fb w2=02e8c8 w3=9fd3af w4=e7a9ab w8=7267ef
class_weight               bf16 w1=bda72e w2=d69595 w3=6f1b58 w4=4253aa w8=3e841e
class_weight               fp16 w1=60076e w2=48d26c w3=25fbc2 w4=0c381f w8=11cc34
class_weight               fp32 w1=a0fbde w2=bf04d7 w3=58ed2a w4=012f2d w8=5794bd
class_weight               fp64 w1=92ab39 w2=c742bc w3=c80a87 w4=2324ae w8=0c622f
class_weight_ignored       bf16 w1=d384e3 w2=7848fd w3=316057 w4=281ff1 w8=03447a
class_weight_ignored       fp16 w1=00c234 w2=e56a55 w3=71ed67 w4=c55aa6 w8=318b5f
class_weight_ignored       fp32 w1=7d0c33 w2=7e471b w3=db90e9 w4=dee235 w8=a87f67
class_weight_ignored       fp64 w1=2c6554 w2=50001c w3=db0b1c w4=7d078d w8=7d88fe
class_weight_mean          bf16 w1=c0e5f0 w2=d063c5 w3=69de99 w4=2ef717 w8=a5c829
class_weight_mean          fp16 w1=e36f89 w2=fed155 w3=ff97a7 w4=af3711 w8=7b658e
class_weight_mean          fp32 w1=04ba97 w2=63b866 w3=bcf648 w4=47787a w8=947deb
class_weight_mean          fp64 w1=96a404 w2=c083b4 w3=671dc1 w4=469f2d w8=3b2f1c
class_weight_smoothing     bf16 w1=92ed25 w2=30b57b w3=3eb223 w4=c77a21 w8=4a8db7
class_weight_smoothing     fp16 w1=802b14 w2=baccee w3=cb0095 w4=66cf75 w8=16cb06
class_weight_smoothing     fp32 w1=412810 w2=616034 w3=230fa3 w4=720f51 w8=34eba9
class_weight_smoothing     fp64 w1=62079d w2=6e3dc6 w3=ac7f1a w4=2403e5 w8=aa1e1b
classic                    bf16 w1=13d6b3 w1of2=5d57ba w1of3=621e97 w1of4=39e12b w1of8=ccb0b4 w2=2174cf w2of4=0ed320 w2of4s=0ed320 w2of8=110699 w2of8s=110699 w3=f982b4 w4=a4515c w4of8=ceaae1 w4of8s=ceaae1 w8=aa11b9
classic                    fp16 w1=3571f9 w1of2=99346f w1of3=34c6fc w1of4=95d7cf w1of8=ecf6d0 w2=9cc0ef w2of4=22fbd7 w2of4s=22fbd7 w2of8=d52ad8 w2of8s=d52ad8 w3=7db059 w4=e258dd w4of8=aa7d6a w4of8s=aa7d6a w8=c9396e
classic                    fp32 w1=43a25e w1of2=6b8b20 w1of3=b75f12 w1of4=6b3f2a w1of8=71925a w2=91ae18 w2of4=e40e91 w2of4s=e40e91 w2of8=bd8c9e w2of8s=bd8c9e w3=0b3708 w4=345b03 w4of8=cf019c w4of8s=cf019c w8=59eda9
classic                    fp64 w1=aff697 w1of2=c23a4d w1of3=9e447d w1of4=9cd83a w1of8=79c221 w2=316340 w2of4=0d98d4 w2of4s=0d98d4 w2of8=c1d23a w2of8s=c1d23a w3=703650 w4=540ade w4of8=860f0f w4of8s=860f0f w8=0db6ac
distant_maxima             bf16 w1=e9afdc w2=f4eccd w3=9f4bbb w4=de2373 w8=4176cd
distant_maxima             fp16 w1=9db4f7 w2=4c39b5 w3=d6a87c w4=d871de w8=23de18
distant_maxima             fp32 w1=cf29a5 w2=cdac80 w3=ab12ce w4=bed46d w8=e39b00
distant_maxima             fp64 w1=b767d9 w2=af105d w3=e5cd84 w4=7d61e1 w8=49bb39
edge_peak                  bf16 w1=b89f22 w2=43810a w3=63e5d0 w4=4b1a0e w8=11d239
edge_peak                  fp16 w1=1dc04f w2=d8f02b w3=3eccd4 w4=b1f5e7 w8=4a339c
edge_peak                  fp32 w1=b64116 w2=d5018e w3=4a67cb w4=46e86b w8=d778bc
edge_peak                  fp64 w1=cf3b36 w2=5f4e9c w3=ea3b40 w4=9247db w8=6d0b96
edge_targets               bf16 w1=5c80f8 w2=c71eaa w3=d7e83d w4=99cd13 w8=330784
edge_targets               fp16 w1=1cba63 w2=f903db w3=da7223 w4=2dea92 w8=8e53a1
edge_targets               fp32 w1=aa2b07 w2=1dc3d4 w3=104306 w4=c0d065 w8=46994e
edge_targets               fp64 w1=e53a1a w2=0909b8 w3=6db82e w4=16ac75 w8=d4b51a
empty_first                bf16 w2=c34bd5 w3=4985a0 w4=4fc10f w8=cee3fa
empty_first                fp16 w2=00e302 w3=1e4a01 w4=b5cf92 w8=85cba4
empty_first                fp32 w2=7dbfa5 w3=a46f25 w4=43b2b4 w8=ba8b51
empty_first                fp64 w2=384fda w3=4947ea w4=9720c6 w8=c3d3fc
empty_last                 bf16 w2=4ffe17 w3=537830 w4=e6929e w8=b57a41
empty_last                 fp16 w2=893fb6 w3=ee3a92 w4=cc4be8 w8=62f7bd
empty_last                 fp32 w2=70a45b w3=efb3d9 w4=474cdf w8=1ba7b6
empty_last                 fp64 w2=637635 w3=c51991 w4=6664b2 w8=d17e97
entropy_alone              bf16 w1=e4f083 w2=b09dcc w3=c5799d w4=078303 w8=486193
entropy_alone              fp16 w1=835575 w2=a46176 w3=ce740e w4=44d3b4 w8=d94493
entropy_alone              fp32 w1=6c82fe w2=a472f2 w3=3f98ab w4=d1f45a w8=65e7d0
entropy_alone              fp64 w1=3a7ed0 w2=9f815e w3=5a7dfc w4=b3b55d w8=a33529
every_option               bf16 w1=bf7e86 w1of2=ce236d w1of3=21580e w1of4=26873e w1of8=b65825 w2=1e3667 w2of4=72a7e6 w2of4s=72a7e6 w2of8=7f36b0 w2of8s=7f36b0 w3=5530fb w4=e53db3 w4of8=867219 w4of8s=867219 w8=27513e
every_option               fp16 w1=24cd61 w1of2=af1a8d w1of3=d9bf20 w1of4=ed4071 w1of8=0e2966 w2=2b3e59 w2of4=11138a w2of4s=11138a w2of8=1530c2 w2of8s=1530c2 w3=ca473b w4=428bee w4of8=beab24 w4of8s=beab24 w8=7b91e8
every_option               fp32 w1=83d199 w1of2=c88a92 w1of3=c66bab w1of4=a96560 w1of8=2a9117 w2=2b4099 w2of4=78b652 w2of4s=78b652 w2of8=00224f w2of8s=00224f w3=fc3aac w4=4f0bd5 w4of8=fe0b38 w4of8s=fe0b38 w8=bc08b8
every_option               fp64 w1=e03175 w1of2=0b54ad w1of3=ab7f33 w1of4=900b15 w1of8=12d347 w2=24d694 w2of4=0f0914 w2of4s=0f0914 w2of8=7eb453 w2of8s=7eb453 w3=fe6943 w4=9dcef1 w4of8=4379f4 w4of8s=4379f4 w8=e01727
first_rank_targets         bf16 w1=6104ea w2=2f8ee6 w3=c4a881 w4=a3e83e w8=0aba02
first_rank_targets         fp16 w1=29831c w2=75313e w3=489910 w4=18a5ef w8=46b48b
first_rank_targets         fp32 w1=a025f9 w2=c49a1c w3=7bab63 w4=f1f5e3 w8=31e558
first_rank_targets         fp64 w1=f0f349 w2=3f2e8b w3=e18566 w4=22a4f4 w8=5e5334
flat                       bf16 w1=b61366 w2=0fdef9 w3=6f98c2 w4=301ac3 w8=037906
flat                       fp16 w1=a074a4 w2=a4bee2 w3=34131b w4=cfa5e6 w8=d9a954
flat                       fp32 w1=30cbcb w2=b0def1 w3=89de76 w4=2a6ab1 w8=207f80
flat                       fp64 w1=b9c122 w2=dda092 w3=664a92 w4=1eeedb w8=eeee69
flat_tail                  bf16 w1=39ca8c w2=fc41b3 w3=2cfa79 w4=cd15ff w8=e98533
flat_tail                  fp16 w1=cd3202 w2=04d2bc w3=9c1767 w4=117f1f w8=0964ad
flat_tail                  fp32 w1=d34d3f w2=d0d9f0 w3=23111a w4=34f65e w8=7a0ceb
flat_tail                  fp64 w1=f979e7 w2=6b53c1 w3=5a1360 w4=685447 w8=23dc16
frozen                     bf16 w1=3ac357 w2=84b2e9 w3=73864a w4=6e7af4 w8=355a45
frozen                     fp16 w1=dbebff w2=6b8f93 w3=9df259 w4=b9f11f w8=bb37e8
frozen                     fp32 w1=2a6c1a w2=a53eb1 w3=934590 w4=2a004c w8=c1a9bb
frozen                     fp64 w1=4524eb w2=767524 w3=d05929 w4=ccab67 w8=472a44
frozen_hidden              bf16 w1=583753 w2=436f5a w3=951c5c w4=7cb3df w8=e6c880
frozen_hidden              fp16 w1=83fe64 w2=3e745a w3=17bdef w4=bcabf5 w8=f2f4fe
frozen_hidden              fp32 w1=3cd2e0 w2=421080 w3=bacd3e w4=b4ff59 w8=c2f02b
frozen_hidden              fp64 w1=7b4298 w2=4c411b w3=071d62 w4=718196 w8=2c3f77
frozen_weight              bf16 w1=ebaac0 w2=ab20d5 w3=c3effa w4=4952e6 w8=1c4721
frozen_weight              fp16 w1=5f3e32 w2=2dd19c w3=62fc77 w4=5b3b35 w8=16e4eb
frozen_weight              fp32 w1=f708b0 w2=6ff887 w3=d8f9ae w4=16d404 w8=7e1fd1
frozen_weight              fp64 w1=a64585 w2=e2284a w3=bd2f45 w4=66c95e w8=8ea1f6
ignored                    bf16 w1=7aff79 w2=8e2db0 w3=b5cded w4=908295 w8=3c9786
ignored                    fp16 w1=5a46b9 w2=9bf298 w3=2c592a w4=dc63de w8=d454ed
ignored                    fp32 w1=8af512 w2=2f9001 w3=d4281c w4=231f11 w8=eb88e5
ignored                    fp64 w1=e6123d w2=4b8f45 w3=5d6815 w4=69029b w8=f85596
ignored_all                bf16 w1=64d38a w2=623764 w3=a9f1d4 w4=0683fc w8=6846b8
ignored_all                fp16 w1=7d0d41 w2=fabee2 w3=884815 w4=587837 w8=073822
ignored_all                fp32 w1=f12921 w2=5080ee w3=4d72b6 w4=83b42e w8=9f905e
ignored_all                fp64 w1=46808d w2=61b299 w3=2ae817 w4=593b94 w8=650096
ignored_all_sum            bf16 w1=a6ae3f w2=dfa2ad w3=98fa9e w4=521a41 w8=de5282
ignored_all_sum            fp16 w1=982b0a w2=a511c7 w3=9be385 w4=bed420 w8=cccfda
ignored_all_sum            fp32 w1=bb67cc w2=de040d w3=ccad1a w4=a8ee1b w8=b7eac1
ignored_all_sum            fp64 w1=8d08db w2=7a1e1c w3=8b1f17 w4=b07703 w8=55d9f2
ignored_class_0            bf16 w1=8ffd02 w2=6d9604 w3=4ab7bb w4=e1f829 w8=fd7f13
ignored_class_0            fp16 w1=a3ff6a w2=5ef871 w3=bbaa76 w4=2c75a5 w8=be19ec
ignored_class_0            fp32 w1=1a288c w2=61ab86 w3=dce43a w4=1d781a w8=a8de3c
ignored_class_0            fp64 w1=8866bb w2=9e52ad w3=49a4a7 w4=932993 w8=e9f659
ignored_class_7            bf16 w1=693692 w2=80e844 w3=9b8297 w4=ee9912 w8=1d0f4c
ignored_class_7            fp16 w1=335b98 w2=d43b6c w3=561ea4 w4=e86b12 w8=cc0161
ignored_class_7            fp32 w1=430a34 w2=6e71ce w3=fc66a3 w4=28a7a0 w8=504358
ignored_class_7            fp64 w1=829592 w2=046d3c w3=8c835a w4=09b538 w8=9f4075
ignored_half               bf16 w1=cbf605 w2=943106 w3=b70736 w4=44f016 w8=a52f0c
ignored_half               fp16 w1=185e48 w2=14115e w3=8e9d3c w4=ea2268 w8=d6d1f2
ignored_half               fp32 w1=e9825d w2=679317 w3=345237 w4=b491ae w8=33a015
ignored_half               fp64 w1=935c93 w2=9234ca w3=b84b67 w4=97e7b8 w8=331797
ignored_mean               bf16 w1=5ae6db w2=47ec06 w3=9bb7d0 w4=4aa67a w8=f9dae4
ignored_mean               fp16 w1=a6a17a w2=1ddfbe w3=6e967b w4=960d35 w8=3019a8
ignored_mean               fp32 w1=740467 w2=dfd360 w3=b1d865 w4=9810d7 w8=647897
ignored_mean               fp64 w1=51969f w2=4fd108 w3=6a9d9e w4=59b64b w8=c75757
ignored_past_the_end       bf16 w1=ede502 w2=5ce5b5 w3=3b39d0 w4=9fc97a w8=4897a7
ignored_past_the_end       fp16 w1=b9823a w2=ef81da w3=e7c1c8 w4=50a8d8 w8=5d7753
ignored_past_the_end       fp32 w1=1e438e w2=481f98 w3=8a2ff4 w4=6ed42e w8=ea7896
ignored_past_the_end       fp64 w1=6ac595 w2=cdc7dc w3=d72bf4 w4=e476f2 w8=1f4e00
ignored_sum                bf16 w1=1c45d0 w2=27cae2 w3=0c4088 w4=c1fdc1 w8=639755
ignored_sum                fp16 w1=3751cb w2=3c6220 w3=35bfad w4=8e9021 w8=7e6349
ignored_sum                fp32 w1=7088eb w2=4b78b2 w3=d62aa9 w4=4ae060 w8=5e6e6d
ignored_sum                fp64 w1=77bf87 w2=5d5fdc w3=269464 w4=5433c5 w8=7afb44
int32_targets              bf16 w1=ee7cff w2=ae487e w3=252ed7 w4=dde174 w8=677c19
int32_targets              fp16 w1=ab2775 w2=66adba w3=d1ce39 w4=99c564 w8=973c63
int32_targets              fp32 w1=1527a8 w2=55a2bd w3=c2d0a4 w4=9c56c3 w8=6cd47c
int32_targets              fp64 w1=948a99 w2=6c7e1d w3=207f4f w4=27d390 w8=83bcdf
last_rank_targets          bf16 w1=4b7821 w2=e8564d w3=3a3187 w4=1e946e w8=325727
last_rank_targets          fp16 w1=924161 w2=e5de36 w3=aef722 w4=94ed6e w8=5768ff
last_rank_targets          fp32 w1=785a6b w2=2779b7 w3=215477 w4=21febf w8=43fdbf
last_rank_targets          fp64 w1=9e8425 w2=79d4c9 w3=79f6d9 w4=b2a94c w8=543608
log_probs_alone            bf16 w1=5f61b1 w2=0c4bf9 w3=a0abf9 w4=90d2dd w8=868f1c
log_probs_alone            fp16 w1=82aa46 w2=9c529c w3=1bf515 w4=ab796f w8=553d31
log_probs_alone            fp32 w1=b20958 w2=9fb690 w3=61b0a5 w4=7c0a0c w8=b15233
log_probs_alone            fp64 w1=dffd65 w2=b4237d w3=eae12e w4=9909c8 w8=ee9c55
logits_1d                  bf16 w1=21a07c w2=7c6437 w3=c47182 w4=1fe6d2 w8=86d6f0
logits_1d                  fp16 w1=78c065 w2=1bbb16 w3=a48392 w4=31f97e w8=035da7
logits_1d                  fp32 w1=910f5a w2=0d1686 w3=b0f52b w4=0dbfa4 w8=be063f
logits_1d                  fp64 w1=a363a8 w2=d4a99a w3=b58191 w4=49a42d w8=0e2966
logits_2d                  bf16 w1=8518b3 w2=9d202c w3=18a4f6 w4=e73b3f w8=244298
logits_2d                  fp16 w1=aca675 w2=9921cd w3=118abe w4=4b14bb w8=7cd78d
logits_2d                  fp32 w1=d686eb w2=79f5fd w3=02e0ed w4=4d4b1f w8=789c1f
logits_2d                  fp64 w1=977580 w2=4ec377 w3=2909ee w4=2d1874 w8=a7821b
logits_4d                  bf16 w1=c9c8db w2=dd7351 w3=91c885 w4=b72a06 w8=fad8e3
logits_4d                  fp16 w1=5abcf3 w2=c483b1 w3=4b88b6 w4=4c5e88 w8=f0f590
logits_4d                  fp32 w1=24f99d w2=9d73f7 w3=f05a3c w4=95fb55 w8=3d2d0f
logits_4d                  fp64 w1=d74088 w2=63397e w3=73618c w4=73b658 w8=57f7a7
long_accumulation          bf16 w1=4b61c1 w2=d09194 w3=5b8b70 w4=0f128f w8=e64b2f
long_accumulation          fp16 w1=f04156 w2=4221f9 w3=6dae0c w4=cc58bf w8=4a0475
long_accumulation          fp32 w1=d2230e w2=58a8c8 w3=aa931f w4=307d6a w8=e1591a
long_accumulation          fp64 w1=3b664a w2=822388 w3=d1a18c w4=da753d w8=21da7c
losing_targets             bf16 w1=7505a3 w2=dbefd8 w3=5b5ce4 w4=9eed9e w8=7c9553
losing_targets             fp16 w1=836505 w2=b13236 w3=7b1940 w4=4fc2b6 w8=f14ec8
losing_targets             fp32 w1=506744 w2=78c7a5 w3=f81f9c w4=1e4670 w8=ab6df3
losing_targets             fp64 w1=04a8ca w2=abadf4 w3=61d70b w4=932242 w8=2ec8f1
loss_scale                 bf16 w1=2d5d96 w2=60ef14 w3=117573 w4=45d94f w8=f6ed7c
loss_scale                 fp16 w1=d6a30a w2=2929e0 w3=a55d8e w4=4145cf w8=69c874
loss_scale                 fp32 w1=69fed9 w2=c77dfe w3=4d6246 w4=2252bf w8=dc37f9
loss_scale                 fp64 w1=5ed3cd w2=ede07c w3=9a27d1 w4=149925 w8=e51bf9
many_tokens                bf16 w1=3afe97 w2=248d61 w3=624cf8 w4=3be508 w8=88915f
many_tokens                fp16 w1=4756b9 w2=b5a5d5 w3=6fa14d w4=853c06 w8=f119bb
many_tokens                fp32 w1=38a28e w2=73d320 w3=6503a5 w4=ddf74f w8=779151
many_tokens                fp64 w1=4c00a6 w2=60f580 w3=1dd9f7 w4=dc84ba w8=44ddf9
many_tokens_mean           bf16 w1=0629ef w2=aebe13 w3=73227f w4=b6acef w8=285159
many_tokens_mean           fp16 w1=ecb8e1 w2=76c3dc w3=c3c4f2 w4=4c6e9d w8=35afe8
many_tokens_mean           fp32 w1=c52e0a w2=fa064a w3=b62c90 w4=7910d4 w8=69e600
many_tokens_mean           fp64 w1=0fb24a w2=f18269 w3=ad5513 w4=452755 w8=4b352d
masked_blocks              bf16 w1=9efa27 w2=82a725 w3=e5805b w4=511123 w8=317906
masked_blocks              fp16 w1=5517ee w2=0904f7 w3=c45553 w4=f29bcf w8=f8d2c7
masked_blocks              fp32 w1=0d6ea7 w2=b93224 w3=3804cc w4=5631d4 w8=927bd9
masked_blocks              fp64 w1=aeb4ff w2=3ed339 w3=e6bc32 w4=6d00b9 w8=3b8e3b
masked_columns             bf16 w1=c2cccb w2=72f1c4 w3=8ee623 w4=633f10 w8=4f186f
masked_columns             fp16 w1=8ce656 w2=cd2935 w3=75cbc2 w4=2746e9 w8=6bef87
masked_columns             fp32 w1=9436db w2=78ea2f w3=f5e610 w4=f6e246 w8=248d95
masked_columns             fp64 w1=8ca703 w2=1533ba w3=76c93a w4=6b18a5 w8=2c0227
masked_shard               bf16 w1=ca01bc w2=2369ea w3=680258 w4=9fd39d w8=67c3d9
masked_shard               fp16 w1=7c75fe w2=cd8df6 w3=b74f45 w4=79eb97 w8=325b04
masked_shard               fp32 w1=058afe w2=526e17 w3=ab8cce w4=38325b w8=96a363
masked_shard               fp64 w1=c18d3c w2=1776b7 w3=671ae4 w4=5f0410 w8=ae88e8
masked_shard_far_down      bf16 w1=1f8400 w2=38bf60 w3=b6eab3 w4=bd328a w8=4725ed
masked_shard_far_down      fp16 w1=5b525f w2=df205c w3=89bc39 w4=ee4513 w8=764a72
masked_shard_far_down      fp32 w1=413166 w2=c499dc w3=8d7cfa w4=56ab18 w8=b658c5
masked_shard_far_down      fp64 w1=0baa7b w2=5081de w3=8d242b w4=d662cc w8=a8e901
mean                       bf16 w1=52e470 w2=522ce5 w3=94f717 w4=078211 w8=3d1044
mean                       fp16 w1=2ff21a w2=05a6fc w3=02da1e w4=aa94f0 w8=7f3144
mean                       fp32 w1=45a328 w2=2b8ca7 w3=973f6e w4=075331 w8=847dec
mean                       fp64 w1=7ef87c w2=14eb5c w3=50c13c w4=55412a w8=69842d
mixed_00                   bf16 w1=34dfa9 w2=993eca w3=c53131 w4=8bcac2 w8=b6d294
mixed_00                   fp16 w1=4dccea w2=c4e508 w3=39fe44 w4=203d5f w8=19b1d0
mixed_00                   fp32 w1=0bce86 w2=185e44 w3=44f2c4 w4=022219 w8=38d4ff
mixed_00                   fp64 w1=39affa w2=a8bbb1 w3=db7417 w4=81b0f3 w8=3fabdf
mixed_01                   bf16 w1=ef7ef2 w2=03e03e w3=66d90d w4=ccc064 w8=4b0128
mixed_01                   fp16 w1=72d169 w2=dd171f w3=fc98b8 w4=53e042 w8=c02a48
mixed_01                   fp32 w1=d06fb1 w2=77b22f w3=ddef71 w4=491ee8 w8=1311e0
mixed_01                   fp64 w1=2a747e w2=d8a645 w3=11fc16 w4=91a46f w8=37110b
mixed_02                   bf16 w1=ff29c6 w2=bf5858 w3=f11215 w4=86f756 w8=3911c6
mixed_02                   fp16 w1=810fd8 w2=2463f6 w3=39c4f7 w4=26ea7e w8=b01764
mixed_02                   fp32 w1=7a339e w2=a073c4 w3=edc33a w4=eefde5 w8=9098fb
mixed_02                   fp64 w1=f603ae w2=4d89a3 w3=80fd2c w4=ed0619 w8=8338d4
mixed_03                   bf16 w1=328843 w2=fb7b60 w3=291300 w4=aa780c w8=9bc983
mixed_03                   fp16 w1=1feec5 w2=aacb68 w3=5cc7e9 w4=5e9001 w8=219236
mixed_03                   fp32 w1=afd5c6 w2=e11f7f w3=20db72 w4=18756c w8=65b85c
mixed_03                   fp64 w1=574fc1 w2=f21672 w3=cf5f43 w4=781af5 w8=dc8fa4
mixed_04                   bf16 w1=a11e2c w2=359979 w3=a24f72 w4=83e6b3 w8=23b1ea
mixed_04                   fp16 w1=9a07de w2=5a3bc0 w3=632a1d w4=9d5335 w8=a2caa8
mixed_04                   fp32 w1=b08c8a w2=c45e2c w3=c0cd10 w4=e29ced w8=567a53
mixed_04                   fp64 w1=e15cb9 w2=6a04bf w3=ab3a86 w4=6c22df w8=5b3381
mixed_05                   bf16 w1=a8d5ea w2=c1e6c6 w3=c11823 w4=129533 w8=c75bad
mixed_05                   fp16 w1=b87764 w2=f6a0dc w3=b048c4 w4=2df066 w8=9a38c8
mixed_05                   fp32 w1=9385f6 w2=dc279f w3=3749a6 w4=d30b94 w8=9b8c6b
mixed_05                   fp64 w1=b8846b w2=12d7af w3=8f0c12 w4=e5017b w8=a4063b
mixed_06                   bf16 w1=d89996 w2=017ae6 w3=ee6ae8 w4=26bd4f w8=23aea0
mixed_06                   fp16 w1=f7b8ae w2=5d93db w3=f343fc w4=dff51a w8=5a7fa5
mixed_06                   fp32 w1=ed9b8a w2=c138db w3=5e727c w4=7d8565 w8=4ff7d2
mixed_06                   fp64 w1=976b28 w2=dac428 w3=023f9a w4=9b0611 w8=563ee5
mixed_07                   bf16 w1=c972c6 w2=9b4d1f w3=2ef484 w4=22ee85 w8=b59a70
mixed_07                   fp16 w1=3990cd w2=3b0a8c w3=02e9c8 w4=b79956 w8=177645
mixed_07                   fp32 w1=2f7c49 w2=fca728 w3=8e63bf w4=213156 w8=d2227b
mixed_07                   fp64 w1=9d10cc w2=a0a053 w3=ce2a81 w4=e57c26 w8=2421b2
mixed_08                   bf16 w1=1ecc5e w2=a6c1d6 w3=8d5796 w4=f5a2ad w8=414e2d
mixed_08                   fp16 w1=8083ff w2=58d699 w3=a9677c w4=4e3e82 w8=db9e12
mixed_08                   fp32 w1=01e71d w2=6a921b w3=db6678 w4=2bcc98 w8=2790c4
mixed_08                   fp64 w1=98ae00 w2=c2d2b7 w3=9ee464 w4=72d940 w8=1b186f
mixed_09                   bf16 w1=da609c w2=0c7860 w3=fac021 w4=f11fe9 w8=e2ce9c
mixed_09                   fp16 w1=7a62bc w2=c066e0 w3=5c283c w4=956843 w8=db4857
mixed_09                   fp32 w1=b6a881 w2=95da31 w3=f8da9e w4=76edcf w8=b62378
mixed_09                   fp64 w1=46ac5b w2=695222 w3=642cd6 w4=e1351f w8=9052cb
mixed_10                   bf16 w1=e59e54 w2=d3e7e4 w3=d7e103 w4=8e559d w8=b5f9fd
mixed_10                   fp16 w1=6fa687 w2=5f0664 w3=372162 w4=e70cd9 w8=a85fb5
mixed_10                   fp32 w1=1c65e1 w2=61ff90 w3=f51b3f w4=022f51 w8=ee96bc
mixed_10                   fp64 w1=4a680c w2=d0789d w3=4fa63d w4=cfb275 w8=eda969
mixed_11                   bf16 w1=ef2b6f w2=334bda w3=6a35f3 w4=be6137 w8=3056f5
mixed_11                   fp16 w1=69d7a3 w2=f9504a w3=899085 w4=a87943 w8=781dfc
mixed_11                   fp32 w1=ca4d9d w2=352366 w3=c37318 w4=0d7e9b w8=aafe38
mixed_11                   fp64 w1=f53145 w2=d45eea w3=066fcb w4=37d672 w8=812236
mixed_12                   bf16 w1=2bbfe8 w2=59da65 w3=3f01bb w4=addff8 w8=11f668
mixed_12                   fp16 w1=23263e w2=abc207 w3=6b884a w4=d1c06f w8=4f5d86
mixed_12                   fp32 w1=e4437d w2=de8fc2 w3=a58b5c w4=4964bf w8=9b847d
mixed_12                   fp64 w1=aa19de w2=4d32dd w3=be5281 w4=c71c86 w8=cff943
mixed_13                   bf16 w1=d65d5e w2=c585ba w3=e6cc94 w4=217949 w8=58f078
mixed_13                   fp16 w1=c8137c w2=b564d1 w3=26d6f2 w4=af57eb w8=7e067d
mixed_13                   fp32 w1=3684f2 w2=5db52d w3=c21607 w4=a130e1 w8=1ed4d0
mixed_13                   fp64 w1=1a476b w2=e4cbae w3=5fe27c w4=30e72d w8=62be01
mixed_14                   bf16 w1=af234c w2=fcc67f w3=e400a1 w4=c4e96e w8=b02f51
mixed_14                   fp16 w1=f44d65 w2=6cff96 w3=2f0e5d w4=e2baf1 w8=01c69d
mixed_14                   fp32 w1=0ccc55 w2=134cc8 w3=fe31aa w4=9b85d4 w8=dee197
mixed_14                   fp64 w1=b804ad w2=2506cb w3=04d1d9 w4=61ac73 w8=3c93c0
mixed_15                   bf16 w1=378190 w2=c75621 w3=c3a054 w4=2cfe1f w8=d31d4d
mixed_15                   fp16 w1=f6b914 w2=e9acec w3=afc9ac w4=501ae1 w8=db4874
mixed_15                   fp32 w1=69220d w2=164043 w3=65bcde w4=8b30ce w8=6cb872
mixed_15                   fp64 w1=1ff710 w2=7776a7 w3=fb1e1d w4=1b33fd w8=6263bc
mixed_16                   bf16 w1=5d7a9d w2=c3c74d w3=5ced10 w4=886d08 w8=91bdd4
mixed_16                   fp16 w1=5b2c22 w2=f99140 w3=0586e9 w4=66bc4e w8=9b2346
mixed_16                   fp32 w1=26dda2 w2=18e983 w3=e5a8b0 w4=f8110b w8=39a178
mixed_16                   fp64 w1=635ea9 w2=0af0e9 w3=9869b1 w4=696d77 w8=f85d24
mixed_17                   bf16 w1=586e3c w2=96067f w3=1b8fb9 w4=cea0c3 w8=caafc6
mixed_17                   fp16 w1=769904 w2=f1608e w3=2a3d71 w4=ade24b w8=034801
mixed_17                   fp32 w1=1bdc2f w2=3ae21f w3=b937fd w4=f8c19c w8=f04b3d
mixed_17                   fp64 w1=9d72da w2=156a44 w3=913436 w4=9b097c w8=8d7d90
mixed_18                   bf16 w1=fd912a w2=9e0231 w3=685f66 w4=609024 w8=062132
mixed_18                   fp16 w1=911a88 w2=1d554d w3=e0717e w4=927389 w8=05e710
mixed_18                   fp32 w1=6dc0d0 w2=c0aa4b w3=367069 w4=77e972 w8=1604d6
mixed_18                   fp64 w1=0c1eea w2=505223 w3=54b591 w4=5a30c0 w8=e31436
mixed_19                   bf16 w1=effec9 w2=201c03 w3=e2e0da w4=b185f6 w8=687823
mixed_19                   fp16 w1=fbfc07 w2=e886e7 w3=55ffd4 w4=844998 w8=aa6687
mixed_19                   fp32 w1=43ea55 w2=c5e1d1 w3=8790d4 w4=859b8c w8=941e44
mixed_19                   fp64 w1=d40a6b w2=94e790 w3=42799c w4=947301 w8=fc0c10
mixed_20                   bf16 w1=ab315b w2=56df3a w3=d87d07 w4=98f819 w8=0c42b1
mixed_20                   fp16 w1=48f56a w2=041cc9 w3=6c72c9 w4=2f1549 w8=e6faed
mixed_20                   fp32 w1=ffad1a w2=4ce008 w3=6fddfc w4=ed3386 w8=33c32a
mixed_20                   fp64 w1=a4b043 w2=636511 w3=0c1fae w4=faa5c8 w8=13badf
mixed_21                   bf16 w1=7d1bbe w2=d84cf6 w3=a2201c w4=4f0d2f w8=cf12f5
mixed_21                   fp16 w1=b36675 w2=f3094d w3=80cbc8 w4=d7eea6 w8=b1649b
mixed_21                   fp32 w1=3eddad w2=46740e w3=ade141 w4=1de79f w8=18e08c
mixed_21                   fp64 w1=ca8940 w2=75000d w3=2ba680 w4=0040ad w8=0f8a5e
mixed_22                   bf16 w1=2fa36b w2=ec407c w3=dba0cd w4=2b54a5 w8=cb4cb8
mixed_22                   fp16 w1=f589da w2=816aa6 w3=f7c494 w4=ab6ab2 w8=d6e806
mixed_22                   fp32 w1=c6689d w2=013809 w3=f0355e w4=ee1116 w8=aea9f5
mixed_22                   fp64 w1=87ac83 w2=b62391 w3=09da4d w4=fd6bfd w8=f9cef9
mixed_23                   bf16 w1=1b2963 w2=9208d9 w3=d0d8cf w4=5ff241 w8=90e480
mixed_23                   fp16 w1=2e2a84 w2=40f8dd w3=c00ad9 w4=5e6a97 w8=42eb3c
mixed_23                   fp32 w1=cd3910 w2=ac2f3f w3=edfc62 w4=a1ed4a w8=bcef95
mixed_23                   fp64 w1=fcd755 w2=e3d329 w3=c075e8 w4=6eb27f w8=833e4e
mixed_24                   bf16 w1=5ce1d0 w2=7668dc w3=fa683d w4=904aa6 w8=174d4f
mixed_24                   fp16 w1=e40333 w2=4c530a w3=9a77c3 w4=9a31aa w8=d4c9db
mixed_24                   fp32 w1=562667 w2=43fe0c w3=0a81ed w4=1df07a w8=e501b2
mixed_24                   fp64 w1=9153bb w2=41ce5a w3=57254b w4=196816 w8=0c8e09
mixed_25                   bf16 w1=9f7592 w2=747816 w3=d1b737 w4=ddc78c w8=4cc045
mixed_25                   fp16 w1=7dc2c1 w2=b630fc w3=92a908 w4=278656 w8=4c2c37
mixed_25                   fp32 w1=2b6f46 w2=3f49ed w3=ba5306 w4=b49fd1 w8=6279f3
mixed_25                   fp64 w1=8f1897 w2=b65af2 w3=00874d w4=72ff62 w8=231bb5
mixed_26                   bf16 w1=5f5f7b w2=eb69bc w3=b9f153 w4=149e4e w8=77a14f
mixed_26                   fp16 w1=8e7108 w2=6f1f6d w3=a19643 w4=5301e3 w8=5d9c24
mixed_26                   fp32 w1=a77925 w2=4bb100 w3=1e027c w4=3727cb w8=108be4
mixed_26                   fp64 w1=30c3e4 w2=bed260 w3=b4e31b w4=d6192a w8=fea99c
mixed_27                   bf16 w1=6671a7 w2=368146 w3=1e9a46 w4=4f78d7 w8=c06acf
mixed_27                   fp16 w1=82b796 w2=6dd391 w3=5b5a19 w4=01e4e4 w8=e4bbbd
mixed_27                   fp32 w1=4e1e69 w2=dc139b w3=b21e64 w4=9e37cf w8=f8acad
mixed_27                   fp64 w1=81af0f w2=59f178 w3=70c36e w4=6fc859 w8=80b80f
mixed_28                   bf16 w1=c71e68 w2=945557 w3=13a51d w4=f06f23 w8=b0cd63
mixed_28                   fp16 w1=0cef57 w2=60f6eb w3=ede779 w4=494da4 w8=793cad
mixed_28                   fp32 w1=6a499d w2=2e1704 w3=d3ac27 w4=9a170e w8=4725a0
mixed_28                   fp64 w1=cdc5cb w2=8b34a3 w3=87fbae w4=e16d49 w8=ef7827
mixed_29                   bf16 w1=5cd4ab w2=adcae2 w3=cad13e w4=cc3b0c w8=d0eafb
mixed_29                   fp16 w1=8908c3 w2=c6c27c w3=e71b68 w4=1c4127 w8=0dad6f
mixed_29                   fp32 w1=53e665 w2=2227c6 w3=f5b2b5 w4=83a06d w8=207e24
mixed_29                   fp64 w1=82966b w2=87123e w3=50ad8d w4=9665b2 w8=33eb05
mixed_30                   bf16 w1=7f2edd w2=05aea7 w3=0f05f8 w4=a3da26 w8=beba3c
mixed_30                   fp16 w1=990d20 w2=273c6e w3=b725be w4=821c28 w8=15dfaf
mixed_30                   fp32 w1=d44731 w2=cbce7f w3=c29a8e w4=aaf782 w8=0272ee
mixed_30                   fp64 w1=5a8fa9 w2=9739da w3=d899a9 w4=ce8c84 w8=253a99
mixed_31                   bf16 w1=6a6b3c w2=def98f w3=4d877c w4=d38ad8 w8=7a894a
mixed_31                   fp16 w1=a86b0b w2=0f53cf w3=50264e w4=4ff920 w8=dcb325
mixed_31                   fp32 w1=ed4474 w2=339c17 w3=0c280f w4=4d19c2 w8=8b5553
mixed_31                   fp64 w1=7a7c7d w2=746f30 w3=81a1e4 w4=d5ca53 w8=924f06
mixed_32                   bf16 w1=8ec379 w2=14e22f w3=61a05b w4=0d1bc1 w8=b900b5
mixed_32                   fp16 w1=fcc619 w2=c9f832 w3=02b687 w4=3dd296 w8=a10d3a
mixed_32                   fp32 w1=6b5873 w2=5f5f35 w3=844911 w4=558223 w8=0dc614
mixed_32                   fp64 w1=5aa9fe w2=f36cdb w3=9fa38b w4=6360de w8=0b9d6d
mixed_33                   bf16 w1=5dbe76 w2=5e68cc w3=e40ec7 w4=7fe573 w8=2299d9
mixed_33                   fp16 w1=c23389 w2=d32097 w3=651ed1 w4=e2a98e w8=d89917
mixed_33                   fp32 w1=8867b3 w2=f36317 w3=7122eb w4=799780 w8=966d43
mixed_33                   fp64 w1=1a69ac w2=79e5a0 w3=c85802 w4=c21cfd w8=ee53c4
mixed_34                   bf16 w1=18fca3 w2=31e520 w3=8e503a w4=051797 w8=76be98
mixed_34                   fp16 w1=031207 w2=fbff3f w3=119064 w4=10c5ef w8=6d25e9
mixed_34                   fp32 w1=dc4c26 w2=166f6f w3=8052e2 w4=e99d1d w8=5cf5f4
mixed_34                   fp64 w1=8319c1 w2=d2c0fc w3=585739 w4=959128 w8=5fc7b8
mixed_35                   bf16 w1=86c7d1 w2=987a20 w3=90e7b6 w4=b5f887 w8=e7e1fb
mixed_35                   fp16 w1=18d9bf w2=3bb1e8 w3=7bcd79 w4=ef5dad w8=0a79b1
mixed_35                   fp32 w1=848929 w2=604ba4 w3=268c58 w4=38707a w8=56360f
mixed_35                   fp64 w1=e028d0 w2=c8372a w3=420315 w4=48a7e4 w8=42c336
mixed_36                   bf16 w1=d3d9a1 w2=cf627e w3=af3e1b w4=9ead33 w8=600afd
mixed_36                   fp16 w1=1576cd w2=f1a858 w3=8d49c2 w4=8b41ad w8=f01d06
mixed_36                   fp32 w1=caf1e7 w2=5154eb w3=b4814c w4=2fb272 w8=620299
mixed_36                   fp64 w1=d9a5d2 w2=4668f0 w3=84fe0d w4=ab633b w8=a21aa2
mixed_37                   bf16 w1=10b2aa w2=b87639 w3=e8a33e w4=33cd34 w8=f56b01
mixed_37                   fp16 w1=9347fa w2=e71450 w3=2ceb7d w4=0808c2 w8=9ec77c
mixed_37                   fp32 w1=885570 w2=cf6645 w3=02fc86 w4=964d95 w8=e9f9db
mixed_37                   fp64 w1=873359 w2=f8a740 w3=3ee542 w4=df1025 w8=b4e3a2
mixed_38                   bf16 w1=c8e269 w2=53972f w3=240b91 w4=ad6220 w8=255ab9
mixed_38                   fp16 w1=4da451 w2=afc269 w3=994d32 w4=9f6b62 w8=10cf93
mixed_38                   fp32 w1=3f9c53 w2=ce1425 w3=af2e55 w4=48c119 w8=6b544d
mixed_38                   fp64 w1=725e93 w2=4ab5b3 w3=4e282c w4=bc70c6 w8=5d88ec
mixed_39                   bf16 w1=2c34c0 w2=ff2207 w3=d5f582 w4=88adc0 w8=66af6d
mixed_39                   fp16 w1=f3a942 w2=2afd4b w3=531b3f w4=9cea40 w8=dd9bcb
mixed_39                   fp32 w1=a04e6c w2=9f237a w3=eb6a48 w4=70d8aa w8=d08e38
mixed_39                   fp64 w1=080813 w2=00ceaa w3=7f70e7 w4=4e2311 w8=a76039
mixed_40                   bf16 w1=c6a373 w2=ec7267 w3=5b00a5 w4=22c476 w8=6dfdd8
mixed_40                   fp16 w1=cc4910 w2=d4fcf2 w3=c6e47c w4=b78f63 w8=50367b
mixed_40                   fp32 w1=e65e46 w2=7aa76a w3=990d80 w4=3fcc4a w8=0c5ab6
mixed_40                   fp64 w1=858d8b w2=d9ba1b w3=08b59a w4=7c94a2 w8=f79aeb
mixed_41                   bf16 w1=7dbaf9 w2=fcca6a w3=e82829 w4=d58a9a w8=e91b6c
mixed_41                   fp16 w1=53203e w2=f0b105 w3=e7a459 w4=8da5f8 w8=b3a7e6
mixed_41                   fp32 w1=b9251d w2=1178c6 w3=9746f6 w4=a8d74a w8=e13031
mixed_41                   fp64 w1=79d82c w2=1dfd23 w3=9595e9 w4=de4190 w8=eaa047
mixed_42                   bf16 w1=f6085b w2=dcf659 w3=853e7b w4=f06670 w8=e5f915
mixed_42                   fp16 w1=96dacd w2=8cf289 w3=b4613d w4=dbad45 w8=688fec
mixed_42                   fp32 w1=2d73fb w2=2bf958 w3=7a4abb w4=26559f w8=dba7c2
mixed_42                   fp64 w1=36799a w2=1c1c98 w3=babe2c w4=07540d w8=7b9d3d
mixed_43                   bf16 w1=98e5cc w2=95fec9 w3=ebd625 w4=8268d7 w8=21b575
mixed_43                   fp16 w1=fe8e41 w2=c3bba0 w3=1254d7 w4=af8f12 w8=65a400
mixed_43                   fp32 w1=945224 w2=7a3346 w3=f5e7f1 w4=11c2fe w8=c640f8
mixed_43                   fp64 w1=86439f w2=3b2f19 w3=ce406f w4=04402e w8=4dc621
no_grad                    bf16 w1=60981b w2=7fcbdc w3=b8d959 w4=b9b40a w8=60c6dc
no_grad                    fp16 w1=905afe w2=0863e1 w3=7f97a8 w4=dd4ef8 w8=a2feae
no_grad                    fp32 w1=c81cb2 w2=e3b05d w3=10c516 w4=2662f5 w8=97326e
no_grad                    fp64 w1=2c74df w2=149375 w3=f0a3d8 w4=b1cdca w8=fde974
no_tokens                  bf16 w1=6aa7a8 w2=27304a w3=d7c166 w4=d711d5 w8=6a89d7
no_tokens                  fp16 w1=94e793 w2=3837f5 w3=953f04 w4=dafa9f w8=7555fe
no_tokens                  fp32 w1=fcb997 w2=3c9e03 w3=52896f w4=df9946 w8=4faae5
no_tokens                  fp64 w1=988980 w2=c9276a w3=4d4fca w4=690a95 w8=0ec3ce
offset_down                bf16 w1=46c088 w2=3c1fee w3=be0264 w4=37d853 w8=89b2dc
offset_down                fp16 w1=32a22c w2=34832a w3=17600b w4=ab9f8b w8=46db94
offset_down                fp32 w1=2f758a w2=602adc w3=3ad053 w4=cb9917 w8=dfa104
offset_down                fp64 w1=5f0487 w2=79e2b4 w3=3c44e7 w4=b1240c w8=276427
offset_up                  bf16 w1=c9d9f1 w2=58c02c w3=9a3215 w4=30a8cf w8=d645fe
offset_up                  fp16 w1=eb7c01 w2=1692f8 w3=e17420 w4=282ea6 w8=a0dc42
offset_up                  fp32 w1=bc1720 w2=d5b141 w3=d1290d w4=478fb7 w8=f0dbd9
offset_up                  fp64 w1=44dfa0 w2=0b2c79 w3=adfe0a w4=24f97e w8=8f2938
one_class_per_rank         bf16 w1=2d657f w2=e8d222 w3=33264c w4=69b00a w8=8bf4ba
one_class_per_rank         fp16 w1=9317f3 w2=7cf05c w3=1c1582 w4=5f6bb7 w8=957bc3
one_class_per_rank         fp32 w1=4147ac w2=3cc2d3 w3=fc1d7c w4=f5c51a w8=02cd71
one_class_per_rank         fp64 w1=59e33e w2=88c9f9 w3=df88ef w4=dd8131 w8=25fe89
one_token                  bf16 w1=8c11ba w2=c41572 w3=319979 w4=450437 w8=325a2a
one_token                  fp16 w1=40c4fe w2=9e77c5 w3=13de7b w4=5a0add w8=94fca0
one_token                  fp32 w1=bcd223 w2=a2b8d9 w3=1ae855 w4=09c1b8 w8=0af47f
one_token                  fp64 w1=916e23 w2=903bc1 w3=b0f5dd w4=20f243 w8=99e00f
options_off                bf16 w1=90e68e w2=e202b9 w3=efb900 w4=a8693e w8=754fb2
options_off                fp16 w1=fcf8cf w2=67c2db w3=532562 w4=8a11d6 w8=9760ed
options_off                fp32 w1=383dc5 w2=f9ed3c w3=7e8459 w4=cedcfa w8=687e7e
options_off                fp64 w1=d79896 w2=ffedae w3=33af00 w4=36fcc2 w8=2c9503
padded                     bf16 w1=64d917 w2=86df8e w3=6ff20f w4=feb23e w8=03c118
padded                     fp16 w1=862e44 w2=098e4f w3=831a6e w4=6203c0 w8=4264af
padded                     fp32 w1=9885b6 w2=e22bcd w3=15f009 w4=f8345d w8=12a09d
padded                     fp64 w1=c2947e w2=511f07 w3=a418d3 w4=16d3b0 w8=cf1a60
padded_far_down            bf16 w1=3f566f w2=835d0d w3=ced7c6 w4=95b27d w8=ca58fe
padded_far_down            fp16 w1=670f5e w2=fd5bd9 w3=636c73 w4=431df5 w8=298184
padded_far_down            fp32 w1=776630 w2=925ef7 w3=d24775 w4=65e48b w8=6a9238
padded_far_down            fp64 w1=b7748f w2=a31f19 w3=468466 w4=1ac8ac w8=985d51
padded_shard               bf16 w2=c864dd w3=1398b3 w4=aedad5 w8=1d26bd
padded_shard               fp16 w2=7a896d w3=e193d3 w4=f27279 w8=f74b13
padded_shard               fp32 w2=d005a4 w3=868879 w4=a619e5 w8=dca2c6
padded_shard               fp64 w2=4b65f0 w3=a7a03b w4=f74f77 w8=2df7c0
padded_smoothing           bf16 w1=281d3b w2=1b7921 w3=c2c224 w4=8ebba9 w8=874e44
padded_smoothing           fp16 w1=28b5df w2=5e887c w3=56b775 w4=2217b8 w8=5561c1
padded_smoothing           fp32 w1=ebab51 w2=1fdd3e w3=7a3331 w4=43b95d w8=dc17df
padded_smoothing           fp64 w1=a4340f w2=9a5b74 w3=ba8395 w4=3dcd3f w8=95cfb7
padded_softcap             bf16 w1=b54768 w2=024c65 w3=786d8e w4=6a22f6 w8=e07601
padded_softcap             fp16 w1=f5a9ad w2=1306c0 w3=a9fa43 w4=a0ef1a w8=ce39e3
padded_softcap             fp32 w1=d3df13 w2=a96127 w3=bd94a7 w4=968dec w8=e34cef
padded_softcap             fp64 w1=051b80 w2=09784e w3=8efef4 w4=2e4953 w8=ee0831
per_token                  bf16 w1=55688f w1of2=988217 w1of3=dbb3be w1of4=0593fb w1of8=b7ab7d w2=248491 w2of4=8fcad7 w2of4s=8fcad7 w2of8=6ce2d4 w2of8s=6ce2d4 w3=c0e17c w4=40ea5a w4of8=807814 w4of8s=807814 w8=23e2cd
per_token                  fp16 w1=4700da w1of2=7a8413 w1of3=a7bdff w1of4=91e6bb w1of8=51d500 w2=b5f06f w2of4=00c0d6 w2of4s=00c0d6 w2of8=70ce8b w2of8s=70ce8b w3=90056a w4=71a02c w4of8=321431 w4of8s=321431 w8=794b47
per_token                  fp32 w1=e1f794 w1of2=003882 w1of3=2d5ebb w1of4=a7c9bf w1of8=2833ae w2=595ca8 w2of4=b873b5 w2of4s=b873b5 w2of8=4984ac w2of8s=4984ac w3=b05db8 w4=4ec1a2 w4of8=9876f0 w4of8s=9876f0 w8=dba4a9
per_token                  fp64 w1=e5b098 w1of2=eb0c6f w1of3=a10568 w1of4=87870d w1of8=7ef891 w2=c82b12 w2of4=f164ba w2of4s=f164ba w2of8=a003e4 w2of8s=a003e4 w3=8c98a8 w4=6babb0 w4of8=9d9266 w4of8s=9d9266 w8=9f5fd5
reuse                      bf16 w1=63657b w2=0e219e w3=e04c85 w4=9ad34c w8=794d4d
reuse                      fp16 w1=bafa88 w2=6a41b0 w3=4959aa w4=642769 w8=4a7e40
reuse                      fp32 w1=ce81a4 w2=03150b w3=b9f088 w4=df39d0 w8=72f6a5
reuse                      fp64 w1=f115d4 w2=41835b w3=ffba7c w4=23a3d0 w8=5e277b
reuse_options              bf16 w1=710a6c w2=a4e2ed w3=0bbe16 w4=0a3c69 w8=5a4810
reuse_options              fp16 w1=a4962e w2=8d0755 w3=124eb3 w4=86b0ec w8=258494
reuse_options              fp32 w1=621aac w2=6195c6 w3=023858 w4=c1b1c8 w8=b0760a
reuse_options              fp64 w1=c5db52 w2=a50754 w3=bf43aa w4=4f5828 w8=2b2a5f
rising                     bf16 w1=eb593b w2=d6a890 w3=5fa644 w4=7753c2 w8=fb4fbc
rising                     fp16 w1=814ea1 w2=331a0f w3=618f3f w4=2755ba w8=7c7a04
rising                     fp32 w1=9a19c3 w2=824798 w3=2ef03a w4=181832 w8=9f87d5
rising                     fp64 w1=67be02 w2=f4b2c6 w3=bf275f w4=31dad3 w8=48b56e
row_broadcast_upstream     bf16 w1=f6f367 w2=22bfcc w3=396f41 w4=73bc0a w8=a5eaf6
row_broadcast_upstream     fp16 w1=f319d6 w2=c024d6 w3=2c7d48 w4=b1a200 w8=0542a5
row_broadcast_upstream     fp32 w1=898022 w2=6cbc37 w3=7b0cde w4=605c83 w8=ed0761
row_broadcast_upstream     fp64 w1=f95e1c w2=5d0189 w3=8ebba7 w4=18d0fb w8=1d7942
scale_1000                 bf16 w1=e5a30b w2=e7e003 w3=8c888b w4=81c05b w8=6e88cd
scale_1000                 fp16 w1=61cb31 w2=26477c w3=3804e6 w4=460e8f w8=b41377
scale_1000                 fp32 w1=d70267 w2=ff2866 w3=08a20c w4=7b77d3 w8=2d18a7
scale_1000                 fp64 w1=d4d8db w2=7cef72 w3=dd813c w4=9d91ed w8=696045
scale_30                   bf16 w1=525d33 w2=f33753 w3=627b38 w4=8c1304 w8=a33027
scale_30                   fp16 w1=51ba76 w2=1ac504 w3=ba7f1a w4=558757 w8=90d7ee
scale_30                   fp32 w1=6f7932 w2=66a042 w3=4bde09 w4=cc08e9 w8=ca8c58
scale_30                   fp64 w1=9c340c w2=51c6b5 w3=c79a1d w4=1bdcf6 w8=76f850
scale_max                  bf16 w1=e9e0fb w2=993e4e w3=65b1cd w4=4039f4 w8=406d7c
scale_max                  fp16 w1=16600f w2=bc6cb5 w3=61c355 w4=4b7c40 w8=4e9347
scale_max                  fp32 w1=006f64 w2=67b37a w3=db81fc w4=05bf93 w8=04b520
scale_max                  fp64 w1=8af9d5 w2=be6a8d w3=825acd w4=794677 w8=33c1a8
shifted                    bf16 w1=67be3b w2=e9e89d w3=5d387e w4=c58077 w8=c48126
shifted                    fp16 w1=e049ff w2=4c7c2c w3=fc7082 w4=4e2d17 w8=f16329
shifted                    fp32 w1=677300 w2=91f11b w3=cd880c w4=aab5ce w8=8c5008
shifted                    fp64 w1=082a05 w2=c18e1a w3=3213d3 w4=724c51 w8=d54605
sliced                     bf16 w1=571f77 w2=a56b6d w3=c8056c w4=979e01 w8=567c9e
sliced                     fp16 w1=55c844 w2=4fad31 w3=d1735b w4=80f2a1 w8=6b410c
sliced                     fp32 w1=032375 w2=f49a5a w3=5b0c3e w4=be7d43 w8=dbc493
sliced                     fp64 w1=5d8a74 w2=09d8d3 w3=4410c6 w4=cbfb6e w8=aa7783
smoothing                  bf16 w1=e5a499 w2=6b93f7 w3=c2476f w4=43a9c3 w8=9dbdf9
smoothing                  fp16 w1=855ddf w2=1250c1 w3=1f7860 w4=9bfb1b w8=b3f171
smoothing                  fp32 w1=0d8307 w2=456655 w3=5a3c2e w4=0fcbc3 w8=4c2420
smoothing                  fp64 w1=e2b029 w2=df5d4a w3=bebc4c w4=fedfb5 w8=44feec
smoothing_1000             bf16 w1=3a0d6a w2=c4cc39 w3=d4a0dc w4=119572 w8=c48db8
smoothing_1000             fp16 w1=c6d6b1 w2=94143f w3=d2882b w4=6b6532 w8=578b87
smoothing_1000             fp32 w1=bcc959 w2=7dc8ac w3=411e1a w4=f9468b w8=fd1b4b
smoothing_1000             fp64 w1=dba0f4 w2=385ecb w3=01d0fe w4=63ad80 w8=6c97dc
smoothing_heavy            bf16 w1=27b685 w2=f9f0d0 w3=cd1e15 w4=8c7e2e w8=4a0426
smoothing_heavy            fp16 w1=41b01c w2=87aa52 w3=4d97f3 w4=620b99 w8=bdd9f5
smoothing_heavy            fp32 w1=977f57 w2=ee6105 w3=5fb21d w4=5bcd0c w8=fb51f1
smoothing_heavy            fp64 w1=17353b w2=218b82 w3=0215ea w4=0656f3 w8=df0bd4
smoothing_ignored          bf16 w1=f54cb3 w2=b0348d w3=7fce43 w4=784e8f w8=a3164e
smoothing_ignored          fp16 w1=215971 w2=4b6e3c w3=239a55 w4=63ce41 w8=912ff2
smoothing_ignored          fp32 w1=67ca6e w2=1499cf w3=8394be w4=49c0ad w8=11eb04
smoothing_ignored          fp64 w1=55625d w2=b2c869 w3=2ac9f5 w4=2f5adc w8=5d0db3
smoothing_underflow        bf16 w1=78b4ac w2=1ca373 w3=5faedd w4=fc8c5f w8=69a33e
smoothing_underflow        fp16 w1=3356ec w2=5645e9 w3=69e9c7 w4=f41f2b w8=4516c2
smoothing_underflow        fp32 w1=43b874 w2=9f7cc0 w3=db538d w4=11149a w8=7884f8
smoothing_underflow        fp64 w1=d6f01a w2=f9d0ed w3=27f662 w4=f5fc91 w8=79237a
softcap                    bf16 w1=a8618d w2=37c8e7 w3=731b13 w4=3e9f97 w8=c268c2
softcap                    fp16 w1=913443 w2=d9c261 w3=f67d53 w4=ae506f w8=22233f
softcap                    fp32 w1=1d9622 w2=d7f788 w3=a067f5 w4=1c1e94 w8=97eb38
softcap                    fp64 w1=bdd6ea w2=b56688 w3=394552 w4=264e53 w8=04b67b
softcap_far_down           bf16 w1=0942e5 w2=95951c w3=dd0d22 w4=a27547 w8=d0371e
softcap_far_down           fp16 w1=e856e9 w2=952382 w3=93434a w4=9b5682 w8=e45c4c
softcap_far_down           fp32 w1=84009c w2=70b77f w3=bf45df w4=f0a114 w8=c2a2ad
softcap_far_down           fp64 w1=b14ccd w2=fb8539 w3=02a562 w4=30d45a w8=f5fc2d
square                     bf16 w1=9c3b1b w2=905837 w3=a11118 w4=8b5e9d w8=7621f4
square                     fp16 w1=3f4acf w2=297af6 w3=003ffb w4=54529f w8=14a402
square                     fp32 w1=9d1de4 w2=457631 w3=9b8c83 w4=cc2a6e w8=2f33f3
square                     fp64 w1=26eaa2 w2=bd098c w3=79181a w4=40db5b w8=1dff41
stepped                    bf16 w1=fe6b81 w2=0012b4 w3=96358b w4=47cdbf w8=25369c
stepped                    fp16 w1=3df582 w2=0cc9a7 w3=4c45cf w4=72ffe2 w8=94aaac
stepped                    fp32 w1=8d3063 w2=6971e6 w3=30b256 w4=3f6688 w8=360b49
stepped                    fp64 w1=4f3797 w2=00f157 w3=08e91d w4=37e49c w8=942ef5
stepped_targets            bf16 w1=b8efb0 w2=d49a80 w3=ec9222 w4=31205c w8=f53de4
stepped_targets            fp16 w1=4f0ef3 w2=be6359 w3=600a03 w4=e20dfc w8=780a34
stepped_targets            fp32 w1=06c9bf w2=d2f021 w3=5e6321 w4=757c7c w8=8aae87
stepped_targets            fp64 w1=809a80 w2=6ac8eb w3=479b8b w4=1710ce w8=4a26be
sum                        bf16 w1=b47a56 w2=fe59fa w3=4af282 w4=5f0098 w8=8de9c4
sum                        fp16 w1=651e84 w2=d4d02c w3=07d667 w4=4f68ac w8=a81b11
sum                        fp32 w1=5d9c9b w2=758532 w3=8ac6c5 w4=116698 w8=900473
sum                        fp64 w1=4cd11b w2=c06ec4 w3=7807f1 w4=b6a004 w8=4db83e
temperature                bf16 w1=e98bcc w2=f7326f w3=0490ab w4=15f163 w8=fed57a
temperature                fp16 w1=9bc9c2 w2=4035df w3=0af7b0 w4=4bcf6a w8=012f89
temperature                fp32 w1=37e918 w2=8625f7 w3=e23f52 w4=a705cf w8=d29461
temperature                fp64 w1=cad92b w2=955e84 w3=f99dd7 w4=d1ac50 w8=6151e0
temperature_hot            bf16 w1=5ed1cd w2=f59f6a w3=7d7ec2 w4=33de18 w8=308304
temperature_hot            fp16 w1=2995e5 w2=b48bd6 w3=866394 w4=9583f2 w8=8da020
temperature_hot            fp32 w1=73eaff w2=b044f0 w3=a1e4dc w4=723090 w8=f6f9b9
temperature_hot            fp64 w1=16ab45 w2=09933b w3=63e701 w4=3c3400 w8=37e6cf
ties                       bf16 w1=f02452 w2=cdd6f7 w3=f86c8c w4=8ea882 w8=d49dca
ties                       fp16 w1=026684 w2=89569f w3=fd1937 w4=0bf899 w8=5ffd85
ties                       fp32 w1=e77ea8 w2=c2f328 w3=3df169 w4=5b2ba0 w8=8f4dd3
ties                       fp64 w1=5e5ac1 w2=28f765 w3=21c9a4 w4=fd28d6 w8=4c7022
tiny_upstream              bf16 w1=db3083 w2=457467 w3=ee174d w4=be90e1 w8=ac5f92
tiny_upstream              fp16 w1=2c472a w2=abddc0 w3=5197b4 w4=4c93a6 w8=e398c2
tiny_upstream              fp32 w1=efb9dd w2=a0de58 w3=8331e0 w4=c00a96 w8=9e06bf
tiny_upstream              fp64 w1=a2af42 w2=617747 w3=0d5729 w4=d98ea4 w8=d9259d
token_temperature          bf16 w1=0122cf w2=05b772 w3=975f93 w4=15e61c w8=6fe3bc
token_temperature          fp16 w1=737815 w2=4a7d9c w3=8a1898 w4=1d7513 w8=781937
token_temperature          fp32 w1=dcda2f w2=e74aca w3=3d42a6 w4=aafc29 w8=4819e4
token_temperature          fp64 w1=364e42 w2=8dd2b3 w3=233891 w4=a8ce9f w8=13c252
tokens_66000               bf16 w1=75e867 w2=5cbe1f w3=b8204b w4=b44fdb w8=374e10
tokens_66000               fp16 w1=160725 w2=686064 w3=f5a63a w4=823f3c w8=471e21
tokens_66000               fp32 w1=d10d2f w2=2e4eb7 w3=8c3e92 w4=15719a w8=24ad94
tokens_66000               fp64 w1=48da38 w2=8d5bad w3=9975c8 w4=74a6fb w8=96d644
transposed                 bf16 w1=bf43ab w2=d97085 w3=6b410d w4=a024c2 w8=19235d
transposed                 fp16 w1=502db1 w2=1961fc w3=c247a8 w4=847e1d w8=d10095
transposed                 fp32 w1=7d92f7 w2=669891 w3=0416c0 w4=2244a1 w8=69db17
transposed                 fp64 w1=faf1be w2=d870b1 w3=897087 w4=c24c7d w8=ebed47
transposed_targets         bf16 w1=ac7d45 w2=4c88f7 w3=1f369e w4=404a69 w8=c3c8ae
transposed_targets         fp16 w1=4c181d w2=f66f9e w3=f4e3e3 w4=03aa9b w8=c5293f
transposed_targets         fp32 w1=c9a17f w2=1efaeb w3=c0d091 w4=f75b74 w8=e38d9f
transposed_targets         fp64 w1=d8d37b w2=7a11bd w3=8a4dbf w4=38de89 w8=b00ce3
transposed_upstream        bf16 w1=b1b5f4 w2=22e7b7 w3=971519 w4=c852fe w8=4c9281
transposed_upstream        fp16 w1=5ade97 w2=0d9fca w3=86489a w4=7da1b5 w8=6cd88d
transposed_upstream        fp32 w1=9a4604 w2=e797f3 w3=9cfead w4=02708e w8=a9dc1b
transposed_upstream        fp64 w1=e4f60c w2=7c5b52 w3=c21dff w4=ef77a9 w8=7894da
unaligned                  bf16 w1=8b8d6f w2=729df7 w3=73b301 w4=7b16e4 w8=135956
unaligned                  fp16 w1=c05d3b w2=1391ef w3=520deb w4=c54bb9 w8=9baf09
unaligned                  fp32 w1=30b268 w2=ce2a9d w3=a94fa4 w4=7f071c w8=7a2b10
unaligned                  fp64 w1=2e86ba w2=222393 w3=9adbf7 w4=820ba5 w8=6a4b3f
uneven                     bf16 w2=3afb35 w3=ddddcd w4=e6fd44 w8=9a3624
uneven                     fp16 w2=62cf66 w3=1cac0b w4=4f3cc4 w8=68cd89
uneven                     fp32 w2=3fc1bd w3=2b5a15 w4=99cff7 w8=87e042
uneven                     fp64 w2=e99494 w3=3f94e6 w4=25f544 w8=868d49
uneven_options             bf16 w2=44d191 w3=c60df1 w4=791782 w8=27da1e
uneven_options             fp16 w2=d8190d w3=83a732 w4=5496a6 w8=85640f
uneven_options             fp32 w2=be9012 w3=cf84bb w4=3b6d68 w8=c7e750
uneven_options             fp64 w2=961bb7 w3=dc384b w4=791aec w8=a93ccd
unit_scale                 bf16 w1=ccf9ae w2=4f5a8e w3=1b9966 w4=2c0623 w8=a6587c
unit_scale                 fp16 w1=790a07 w2=381e73 w3=94daf9 w4=9bebaf w8=1cf2b0
unit_scale                 fp32 w1=c32b0c w2=d8719b w3=eed24c w4=6b819c w8=df18b5
unit_scale                 fp64 w1=85abff w2=c66be3 w3=cb3293 w4=ce6dbe w8=d4ff78
vocab_128256_flat          bf16 w1=93d326 w2=a9de8b w3=37f82e w4=7db2e7 w8=940216
vocab_128256_flat          fp16 w1=4260bb w2=f9ae3c w3=6dfd0a w4=dba59e w8=5b5c3d
vocab_128256_flat          fp32 w1=85e2dd w2=5a1302 w3=369589 w4=4b3fe1 w8=73c4f2
vocab_128256_flat          fp64 w1=f64f59 w2=e26e78 w3=f30e81 w4=647aa3 w8=ce2bb1
vocab_128256_flat_tail     bf16 w1=b50202 w2=1e2e2e w3=142bad w4=dfd63d w8=0387ed
vocab_128256_flat_tail     fp16 w1=874357 w2=a55f1f w3=0cf312 w4=6dd5e7 w8=02f2ef
vocab_128256_flat_tail     fp32 w1=e0f1b0 w2=ad3f85 w3=dcf338 w4=ae1973 w8=e804ae
vocab_128256_flat_tail     fp64 w1=c579ec w2=8bc367 w3=379be3 w4=7844f5 w8=f324a3
vocab_151936_masked        bf16 w1=a9b7e2 w2=db0366 w3=b679d5 w4=5093fb w8=cbca84
vocab_151936_masked        fp16 w1=869d77 w2=e817dd w3=47f65a w4=e3fa32 w8=6c3193
vocab_151936_masked        fp32 w1=94ef0f w2=fc58b2 w3=e19cfc w4=3a0af7 w8=7d7370
vocab_151936_masked        fp64 w1=19b56b w2=ac7829 w3=71c82a w4=0ef095 w8=b2dbf6
vocab_262144               bf16 w1=1bed47 w2=f1765a w3=b1b39c w4=71faee w8=43ce7a
vocab_262144               fp16 w1=1d238c w2=e7490f w3=54617a w4=754bc5 w8=c92bd0
vocab_262144               fp32 w1=c18668 w2=2131fc w3=b462a1 w4=367275 w8=8402ef
vocab_262144               fp64 w1=9a1a9a w2=9f7409 w3=6c8a9d w4=661765 w8=c8f7cd
vocab_32000                bf16 w1=c2f66a w2=b423d8 w3=2d5d5b w4=f5661d w8=8a5c6e
vocab_32000                fp16 w1=1be932 w2=9304d6 w3=76de71 w4=59642d w8=464518
vocab_32000                fp32 w1=efcb65 w2=a5ea2f w3=ae11c1 w4=3af152 w8=37c7dd
vocab_32000                fp64 w1=ae73ab w2=0a0bfb w3=9464eb w4=099b12 w8=d02b8d
vocab_32000_smoothing      bf16 w1=7ee371 w2=b9cb23 w3=59b754 w4=5290c3 w8=b6edc9
vocab_32000_smoothing      fp16 w1=075119 w2=7777f7 w3=fdc32b w4=262c9e w8=8868a7
vocab_32000_smoothing      fp32 w1=0b70b6 w2=784cf4 w3=759912 w4=ffb844 w8=a0e950
vocab_32000_smoothing      fp64 w1=799889 w2=6d4887 w3=35c153 w4=e5e7af w8=9007cb
vocab_50257                bf16 w1=e5c75f w2=c7e5ce w3=0ff019 w4=b1f179 w8=d3fa38
vocab_50257                fp16 w1=d87c27 w2=ba4691 w3=5e20d8 w4=2ad783 w8=06825f
vocab_50257                fp32 w1=f15892 w2=5d93c3 w3=54394e w4=900370 w8=1f9ce4
vocab_50257                fp64 w1=949f32 w2=470a0b w3=fc64c0 w4=d1d45d w8=660ff4
vocab_50257_padded         bf16 w1=07c22f w2=30850a w3=c28996 w4=936d3f w8=ab036c
vocab_50257_padded         fp16 w1=e89b20 w2=838314 w3=333ff3 w4=be699a w8=f86cbd
vocab_50257_padded         fp32 w1=5f27a8 w2=f4c678 w3=330a9c w4=2ebb25 w8=23cfaf
vocab_50257_padded         fp64 w1=3f9707 w2=42db9a w3=961943 w4=095857 w8=18976e
vocab_50257_uneven         bf16 w2=e0d2c1 w3=5f7ff1 w4=489d36 w8=84dc47
vocab_50257_uneven         fp16 w2=953981 w3=da93bf w4=456b19 w8=c2ac4d
vocab_50257_uneven         fp32 w2=3d4a9d w3=3700d1 w4=c13bc7 w8=f82b3f
vocab_50257_uneven         fp64 w2=a1fb56 w3=cf7e7c w4=8059df w8=752b70
width_1023                 bf16 w1=9858ab w2=f4ae85 w3=7c3f78 w4=a7337d w8=25c5e7
width_1023                 fp16 w1=892326 w2=38cd6a w3=43eb1e w4=f78fb2 w8=38eab1
width_1023                 fp32 w1=129b43 w2=be2a15 w3=90134c w4=23c809 w8=cac0ce
width_1023                 fp64 w1=2de0e4 w2=c9109d w3=d2fc92 w4=3f6201 w8=f3419e
width_127                  bf16 w1=b08c91 w2=27263c w3=06be38 w4=96d094 w8=d9ad7c
width_127                  fp16 w1=22c388 w2=b9c7b4 w3=30b464 w4=d4c5b2 w8=6b1ff7
width_127                  fp32 w1=8f872c w2=9f39ba w3=7dc4cc w4=e02fcf w8=bbb2c4
width_127                  fp64 w1=d20dda w2=29cc73 w3=51cbb1 w4=c5c3c6 w8=289893
width_129                  bf16 w1=cb64c0 w2=5783a9 w3=7f4b99 w4=c3f116 w8=3bf684
width_129                  fp16 w1=f28bc8 w2=7d8bba w3=c1fe1a w4=4a4c27 w8=6751be
width_129                  fp32 w1=4f0078 w2=695e8a w3=d416e5 w4=8f5327 w8=17c811
width_129                  fp64 w1=f5b649 w2=e48fbe w3=c60566 w4=d747ab w8=3c9589
width_4097                 bf16 w1=ded50b w2=a7219e w3=b01aba w4=11d4d0 w8=490858
width_4097                 fp16 w1=70f3b7 w2=32f2da w3=835e11 w4=db2363 w8=9fc9df
width_4097                 fp32 w1=0e391a w2=eadcb1 w3=fc7ea7 w4=b876cd w8=efa9b4
width_4097                 fp64 w1=ff3d33 w2=b37530 w3=035c7e w4=f1b802 w8=c1891a
width_64                   bf16 w1=60e516 w2=d1b0ac w3=3eaece w4=22fa9d w8=9c9030
width_64                   fp16 w1=4b91a1 w2=8a522d w3=db84d9 w4=cb05e1 w8=0518bb
width_64                   fp32 w1=de57f5 w2=a2daea w3=f38755 w4=648a22 w8=91aeac
width_64                   fp64 w1=ad47e1 w2=504c6d w3=f5b530 w4=8cab91 w8=8983e0
winning_targets            bf16 w1=db8109 w2=1558ff w3=c4d575 w4=01f920 w8=51ab99
winning_targets            fp16 w1=1ff5a0 w2=4a1327 w3=d7419e w4=1b8220 w8=08a5ed
winning_targets            fp32 w1=33ba75 w2=71a36d w3=728d34 w4=5dc44c w8=92eeca
winning_targets            fp64 w1=2b89cf w2=4be2d3 w3=a95040 w4=78ba07 w8=96eba9
z_loss                     bf16 w1=6c6de6 w2=7aa79b w3=97ef64 w4=d34589 w8=aedd41
z_loss                     fp16 w1=fd1b00 w2=f066ad w3=3d00af w4=7d322f w8=f48295
z_loss                     fp32 w1=12d746 w2=3b9af7 w3=a721ca w4=afe229 w8=0a233f
z_loss                     fp64 w1=cb3e73 w2=16037b w3=80adef w4=1b254c w8=7d6204
z_loss_ignored             bf16 w1=30242d w2=ef9780 w3=f4ca36 w4=6354bc w8=2664eb
z_loss_ignored             fp16 w1=c976fa w2=18ffd4 w3=e44710 w4=305326 w8=77928e
z_loss_ignored             fp32 w1=c720c7 w2=fb51b2 w3=24529c w4=b49f8d w8=cd7506
z_loss_ignored             fp64 w1=34b9f9 w2=c95d5e w3=768141 w4=ad75be w8=e5dd6b
""",
    )


def test_the_mesh_inputs_stay():
    assert_expected_inline(
        tables.hashes("mesh"),
        """\
all_negative               bf16 w1=803b69 w2=13bc6e w3=0be4ce w4=237a1f w8=9e32b2
all_negative               fp16 w1=1f674b w2=f81507 w3=c8f09e w4=c86461 w8=1b29a3
all_negative               fp32 w1=a87724 w2=1a6f0d w3=710c06 w4=8103ff w8=c04405
all_negative               fp64 w1=8e90a5 w2=f912a8 w3=4da840 w4=ff29fe w8=b3a4dc
autocast                   bf16 w1=745fcd w2=652b26 w3=4b96f4 w4=9ba450 w8=41d68f
autocast                   fp16 w1=632f74 w2=23362e w3=4be4dc w4=f4142b w8=eca907
autocast                   fp32 w1=6632ba w2=dd9191 w3=9a3f7c w4=5916fc w8=a989f2
autocast                   fp64 w1=34f6b5 w2=a9e569 w3=4f61a8 w4=938f73 w8=71c0e2
bad_target_2_32            bf16 w1=d80d6a w2=8cd3a6 w3=15ce7b w4=01fbbd w8=a81827
bad_target_2_32            fp16 w1=59f2a0 w2=115bc4 w3=6b5d2f w4=70968c w8=b874b2
bad_target_2_32            fp32 w1=6fd44c w2=dcf064 w3=c99eba w4=42137c w8=7ba466
bad_target_2_32            fp64 w1=9d3b59 w2=d6eed7 w3=07e0c6 w4=01c4b3 w8=54007d
bad_target_at_the_end      bf16 w1=adb64e w2=bdb653 w3=754360 w4=f05bdb w8=47aeab
bad_target_at_the_end      fp16 w1=cbed21 w2=2fcea9 w3=498577 w4=6c8c9a w8=59d6fb
bad_target_at_the_end      fp32 w1=aad4f1 w2=4fa2f3 w3=c15dde w4=a1fc85 w8=c6d2f3
bad_target_at_the_end      fp64 w1=7e5e33 w2=0b6895 w3=7d7de0 w4=74fb77 w8=cdb734
bad_target_in_padding      bf16 w1=303d1c w2=9587ac w3=9ef7ab w4=c7f3b4 w8=56b6d2
bad_target_in_padding      fp16 w1=8e8b5b w2=675ea4 w3=1d1044 w4=f62c99 w8=8cc3f7
bad_target_in_padding      fp32 w1=c3a7f6 w2=0b9d06 w3=708bd7 w4=f7d7b7 w8=3ce1fe
bad_target_in_padding      fp64 w1=18ad58 w2=f13d51 w3=27b6c4 w4=d417dd w8=cadfc0
bad_target_mean            bf16 w1=24fcc4 w2=8ae6cf w3=c87827 w4=060e3e w8=274b47
bad_target_mean            fp16 w1=e091cf w2=2bbd41 w3=da1d64 w4=e05206 w8=1c63a1
bad_target_mean            fp32 w1=c6e3e9 w2=60c0a4 w3=a1807b w4=d73d30 w8=c6cfa3
bad_target_mean            fp64 w1=6a5a70 w2=dd5d4e w3=b34400 w4=23ea1e w8=9231a0
bad_target_minus_100       bf16 w1=80a36f w2=c3c4c1 w3=7a4e6f w4=ea5af9 w8=a5c9a4
bad_target_minus_100       fp16 w1=5275db w2=094a05 w3=6c7a19 w4=c80986 w8=8baec8
bad_target_minus_100       fp32 w1=4ab0fd w2=fb52d0 w3=399488 w4=7a6abf w8=464291
bad_target_minus_100       fp64 w1=933f15 w2=861cc8 w3=d040a9 w4=e3b332 w8=d1f967
bad_target_negative        bf16 w1=aca5dc w2=201a4c w3=1543fe w4=516976 w8=dae3c3
bad_target_negative        fp16 w1=349507 w2=de26bc w3=675ae9 w4=1236e9 w8=a654f8
bad_target_negative        fp32 w1=3e1155 w2=a92383 w3=1e72b4 w4=8a9b1c w8=c71ce4
bad_target_negative        fp64 w1=f30eeb w2=53163f w3=3dc074 w4=ea57dc w8=d6571f
broadcast_upstream         bf16 w1=bf1b05 w2=193d8b w3=a26ec6 w4=3e42c5 w8=5e976e
broadcast_upstream         fp16 w1=524dc7 w2=a7d317 w3=206204 w4=a4f585 w8=a8fdf0
broadcast_upstream         fp32 w1=43fe73 w2=489817 w3=711ef7 w4=15963b w8=946888
broadcast_upstream         fp64 w1=1e637f w2=4f5cf2 w3=85a646 w4=eb47fa w8=2c0477
class_major                bf16 w1=14d725 w2=77ea42 w3=f77994 w4=128c10 w8=bc27eb
class_major                fp16 w1=7ad955 w2=e5679e w3=165c1d w4=25eceb w8=a11e71
class_major                fp32 w1=5702bc w2=f68216 w3=ac0059 w4=0cef16 w8=18823b
class_major                fp64 w1=048e2c w2=c9e7e5 w3=522031 w4=709926 w8=d684cd
class_weight               bf16 w1=5007f9 w2=ce4af8 w3=719594 w4=1efd83 w8=28f895
class_weight               fp16 w1=5b6b1b w2=573359 w3=e97e75 w4=30692a w8=6b809f
class_weight               fp32 w1=eb74e1 w2=cd56eb w3=dbc6d7 w4=48e36b w8=da5796
class_weight               fp64 w1=b1cf57 w2=93ce3c w3=3fa8b8 w4=79f768 w8=a131e2
class_weight_ignored       bf16 w1=350a74 w2=23df76 w3=f0b7c2 w4=b5c192 w8=0d2f6b
class_weight_ignored       fp16 w1=639d9d w2=7ac0b2 w3=620a74 w4=d36ca6 w8=3fed5c
class_weight_ignored       fp32 w1=a9325c w2=06defc w3=b3e53a w4=e10d1a w8=9ef3c8
class_weight_ignored       fp64 w1=27cae2 w2=a19d53 w3=9ec0ec w4=047b45 w8=b24b21
class_weight_mean          bf16 w1=62854d w2=02ff86 w3=abb2de w4=ca3330 w8=58d61b
class_weight_mean          fp16 w1=43e20f w2=d27133 w3=50d8ba w4=f898bc w8=915fb3
class_weight_mean          fp32 w1=534205 w2=89c5cc w3=2eb976 w4=6f4400 w8=12bf4c
class_weight_mean          fp64 w1=31fcc1 w2=b6a6da w3=47898e w4=90531e w8=a417a3
class_weight_smoothing     bf16 w1=bdf0fa w2=14a609 w3=20d9a2 w4=2fbdfe w8=74b091
class_weight_smoothing     fp16 w1=74134d w2=531c26 w3=944efe w4=575703 w8=b85390
class_weight_smoothing     fp32 w1=5804a6 w2=247466 w3=8e0139 w4=5a78a3 w8=d01bdd
class_weight_smoothing     fp64 w1=32e5b8 w2=350e72 w3=695743 w4=a51141 w8=8ee545
classes_first              bf16 w1=50ff63 w2=3aab22 w3=b162c0 w4=b44007 w8=dd8788
classes_first              fp16 w1=260ef5 w2=baadb7 w3=b934ac w4=ef69be w8=070403
classes_first              fp32 w1=a7382b w2=5ef154 w3=78bde4 w4=159b28 w8=ff155b
classes_first              fp64 w1=00fe38 w2=3abaed w3=2b3c9a w4=8a0e6e w8=b052c3
classes_second             bf16 w1=b08e0d w2=b4247a w3=86746d w4=8ba9e1 w8=def2ab
classes_second             fp16 w1=0ea60c w2=da5230 w3=f79525 w4=674f31 w8=499ec5
classes_second             fp32 w1=0930d1 w2=06e827 w3=61a105 w4=383c01 w8=0983f5
classes_second             fp64 w1=4037e9 w2=0d8c18 w3=eb2be7 w4=a27bc2 w8=fc2399
classic                    bf16 w1=04c92a w1of2=768943 w1of3=8b444b w1of4=c22aa7 w1of8=db4a33 w2=1dfe2e w2of4=96ede6 w2of4s=96ede6 w2of8=41ff44 w2of8s=41ff44 w3=677740 w4=177899 w4of8=89cc02 w4of8s=89cc02 w8=4ad12a
classic                    fp16 w1=fe7bfa w1of2=3b98e6 w1of3=665626 w1of4=1cebbf w1of8=c4df68 w2=4110c6 w2of4=edea3f w2of4s=edea3f w2of8=896be2 w2of8s=896be2 w3=4e0c5b w4=005658 w4of8=829d39 w4of8s=829d39 w8=7581dd
classic                    fp32 w1=b7242a w1of2=724646 w1of3=5df82e w1of4=00f824 w1of8=ba4701 w2=4681ea w2of4=be12a9 w2of4s=be12a9 w2of8=78ea6c w2of8s=78ea6c w3=777e9c w4=b984fb w4of8=8f91d9 w4of8s=8f91d9 w8=e85475
classic                    fp64 w1=043a10 w1of2=775a95 w1of3=5f9d31 w1of4=259a67 w1of8=bce7f0 w2=0ebf75 w2of4=1397af w2of4s=1397af w2of8=eef43f w2of8s=eef43f w3=d2483d w4=92ec93 w4of8=6d3e72 w4of8s=6d3e72 w8=e845a0
distant_maxima             bf16 w1=e46400 w2=c15ddf w3=a148fd w4=d32dbe w8=d047c8
distant_maxima             fp16 w1=5eee27 w2=8e5fba w3=748968 w4=62f689 w8=1f0434
distant_maxima             fp32 w1=2e1018 w2=863433 w3=16f63c w4=4938a3 w8=30c810
distant_maxima             fp64 w1=22494c w2=04a35b w3=04a5c6 w4=d448fd w8=51b7ea
dp1_sp1_tp1                bf16 w1=467163
dp1_sp1_tp1                fp16 w1=7bd06d
dp1_sp1_tp1                fp32 w1=72de98
dp1_sp1_tp1                fp64 w1=1c3479
dp1_sp1_tp1_mean           bf16 w1=b542be
dp1_sp1_tp1_mean           fp16 w1=2b4639
dp1_sp1_tp1_mean           fp32 w1=b44aea
dp1_sp1_tp1_mean           fp64 w1=4b28dd
dp1_sp1_tp2                bf16 w2=632468
dp1_sp1_tp2                fp16 w2=2cb3f0
dp1_sp1_tp2                fp32 w2=7c61a4
dp1_sp1_tp2                fp64 w2=e8df9f
dp1_sp1_tp2_mean           bf16 w2=500dd8
dp1_sp1_tp2_mean           fp16 w2=0284fb
dp1_sp1_tp2_mean           fp32 w2=b4ef43
dp1_sp1_tp2_mean           fp64 w2=4f5ae2
dp1_sp1_tp3                bf16 w3=bc5443
dp1_sp1_tp3                fp16 w3=3bba7f
dp1_sp1_tp3                fp32 w3=bd7732
dp1_sp1_tp3                fp64 w3=8c749f
dp1_sp1_tp3_mean           bf16 w3=82e9c1
dp1_sp1_tp3_mean           fp16 w3=13b4a4
dp1_sp1_tp3_mean           fp32 w3=7469b5
dp1_sp1_tp3_mean           fp64 w3=ad3b44
dp1_sp1_tp4                bf16 w4=b5f0a8
dp1_sp1_tp4                fp16 w4=4223d8
dp1_sp1_tp4                fp32 w4=6a1dc8
dp1_sp1_tp4                fp64 w4=fbe4fa
dp1_sp1_tp4_mean           bf16 w4=dce369
dp1_sp1_tp4_mean           fp16 w4=211415
dp1_sp1_tp4_mean           fp32 w4=c74a71
dp1_sp1_tp4_mean           fp64 w4=7b9097
dp1_sp1_tp8                bf16 w8=70db51
dp1_sp1_tp8                fp16 w8=63aec3
dp1_sp1_tp8                fp32 w8=fd16ab
dp1_sp1_tp8                fp64 w8=942ff9
dp1_sp1_tp8_mean           bf16 w8=ae6479
dp1_sp1_tp8_mean           fp16 w8=2ba790
dp1_sp1_tp8_mean           fp32 w8=951bd5
dp1_sp1_tp8_mean           fp64 w8=506bce
dp1_sp2_tp1                bf16 w2=3450f2
dp1_sp2_tp1                fp16 w2=2630f8
dp1_sp2_tp1                fp32 w2=bf21cd
dp1_sp2_tp1                fp64 w2=f803f3
dp1_sp2_tp1_mean           bf16 w2=7429d2
dp1_sp2_tp1_mean           fp16 w2=251b6b
dp1_sp2_tp1_mean           fp32 w2=73106e
dp1_sp2_tp1_mean           fp64 w2=f6d14b
dp1_sp2_tp2                bf16 w4=ff5df5
dp1_sp2_tp2                fp16 w4=6f75c8
dp1_sp2_tp2                fp32 w4=532731
dp1_sp2_tp2                fp64 w4=2faf31
dp1_sp2_tp2_mean           bf16 w4=d990d3
dp1_sp2_tp2_mean           fp16 w4=c5b656
dp1_sp2_tp2_mean           fp32 w4=9839f5
dp1_sp2_tp2_mean           fp64 w4=b9ebfd
dp1_sp2_tp4                bf16 w8=4c152e
dp1_sp2_tp4                fp16 w8=644c7c
dp1_sp2_tp4                fp32 w8=12d209
dp1_sp2_tp4                fp64 w8=d637e3
dp1_sp2_tp4_mean           bf16 w8=c4da25
dp1_sp2_tp4_mean           fp16 w8=9f0038
dp1_sp2_tp4_mean           fp32 w8=b803aa
dp1_sp2_tp4_mean           fp64 w8=1af54f
dp1_sp3_tp1                bf16 w3=caf899
dp1_sp3_tp1                fp16 w3=3527d8
dp1_sp3_tp1                fp32 w3=558368
dp1_sp3_tp1                fp64 w3=d03bbb
dp1_sp3_tp1_mean           bf16 w3=fb3974
dp1_sp3_tp1_mean           fp16 w3=979323
dp1_sp3_tp1_mean           fp32 w3=14e5f2
dp1_sp3_tp1_mean           fp64 w3=39656d
dp1_sp4_tp1                bf16 w4=c231ce
dp1_sp4_tp1                fp16 w4=dc54b2
dp1_sp4_tp1                fp32 w4=bb6981
dp1_sp4_tp1                fp64 w4=33d7f2
dp1_sp4_tp1_mean           bf16 w4=3c4936
dp1_sp4_tp1_mean           fp16 w4=192402
dp1_sp4_tp1_mean           fp32 w4=99798c
dp1_sp4_tp1_mean           fp64 w4=284c56
dp1_sp4_tp2                bf16 w8=98761b
dp1_sp4_tp2                fp16 w8=d68b0b
dp1_sp4_tp2                fp32 w8=f28280
dp1_sp4_tp2                fp64 w8=7ce1aa
dp1_sp4_tp2_mean           bf16 w8=a72011
dp1_sp4_tp2_mean           fp16 w8=cd17aa
dp1_sp4_tp2_mean           fp32 w8=d98709
dp1_sp4_tp2_mean           fp64 w8=819913
dp1_sp8_tp1                bf16 w8=bca001
dp1_sp8_tp1                fp16 w8=34b79b
dp1_sp8_tp1                fp32 w8=07b36e
dp1_sp8_tp1                fp64 w8=a53da6
dp1_sp8_tp1_mean           bf16 w8=c3ca1f
dp1_sp8_tp1_mean           fp16 w8=ae11da
dp1_sp8_tp1_mean           fp32 w8=79bb42
dp1_sp8_tp1_mean           fp64 w8=009fc9
dp2_sp1_tp1                bf16 w2=aef287
dp2_sp1_tp1                fp16 w2=282c15
dp2_sp1_tp1                fp32 w2=57340a
dp2_sp1_tp1                fp64 w2=9e345a
dp2_sp1_tp1_mean           bf16 w2=50396f
dp2_sp1_tp1_mean           fp16 w2=854d1d
dp2_sp1_tp1_mean           fp32 w2=a2a179
dp2_sp1_tp1_mean           fp64 w2=e6d5db
dp2_sp1_tp2                bf16 w4=89233f
dp2_sp1_tp2                fp16 w4=f70903
dp2_sp1_tp2                fp32 w4=022414
dp2_sp1_tp2                fp64 w4=2c5239
dp2_sp1_tp2_mean           bf16 w4=1270ee
dp2_sp1_tp2_mean           fp16 w4=88972b
dp2_sp1_tp2_mean           fp32 w4=38ec39
dp2_sp1_tp2_mean           fp64 w4=7f50f1
dp2_sp1_tp4                bf16 w8=23bac2
dp2_sp1_tp4                fp16 w8=891cc9
dp2_sp1_tp4                fp32 w8=d945d0
dp2_sp1_tp4                fp64 w8=8eb23a
dp2_sp1_tp4_mean           bf16 w8=712b5e
dp2_sp1_tp4_mean           fp16 w8=e2d1f5
dp2_sp1_tp4_mean           fp32 w8=6e8774
dp2_sp1_tp4_mean           fp64 w8=916253
dp2_sp2_tp1                bf16 w4=7976ee
dp2_sp2_tp1                fp16 w4=fc2254
dp2_sp2_tp1                fp32 w4=818e3e
dp2_sp2_tp1                fp64 w4=0cab43
dp2_sp2_tp1_mean           bf16 w4=44b5e5
dp2_sp2_tp1_mean           fp16 w4=80bbbe
dp2_sp2_tp1_mean           fp32 w4=3e0c77
dp2_sp2_tp1_mean           fp64 w4=5331cf
dp2_sp2_tp2                bf16 w8=639190
dp2_sp2_tp2                fp16 w8=d446fc
dp2_sp2_tp2                fp32 w8=0ec3ba
dp2_sp2_tp2                fp64 w8=799507
dp2_sp2_tp2_mean           bf16 w8=7bbbdd
dp2_sp2_tp2_mean           fp16 w8=713a9c
dp2_sp2_tp2_mean           fp32 w8=57ca79
dp2_sp2_tp2_mean           fp64 w8=eafe77
dp2_sp4_tp1                bf16 w8=106970
dp2_sp4_tp1                fp16 w8=596327
dp2_sp4_tp1                fp32 w8=2cb6d3
dp2_sp4_tp1                fp64 w8=df5efd
dp2_sp4_tp1_mean           bf16 w8=df3e85
dp2_sp4_tp1_mean           fp16 w8=bac252
dp2_sp4_tp1_mean           fp32 w8=8d6a82
dp2_sp4_tp1_mean           fp64 w8=15f425
dp3_sp1_tp1                bf16 w3=94b2d6
dp3_sp1_tp1                fp16 w3=b9a941
dp3_sp1_tp1                fp32 w3=c44ff0
dp3_sp1_tp1                fp64 w3=826305
dp3_sp1_tp1_mean           bf16 w3=8f98b2
dp3_sp1_tp1_mean           fp16 w3=dd53f3
dp3_sp1_tp1_mean           fp32 w3=4dac0a
dp3_sp1_tp1_mean           fp64 w3=819630
dp4_sp1_tp1                bf16 w4=46d8fa
dp4_sp1_tp1                fp16 w4=3ca6c5
dp4_sp1_tp1                fp32 w4=26c0c3
dp4_sp1_tp1                fp64 w4=ce3ead
dp4_sp1_tp1_mean           bf16 w4=e8f819
dp4_sp1_tp1_mean           fp16 w4=29c583
dp4_sp1_tp1_mean           fp32 w4=ccf1cd
dp4_sp1_tp1_mean           fp64 w4=3cb62d
dp4_sp1_tp2                bf16 w8=9e95af
dp4_sp1_tp2                fp16 w8=a4a5a3
dp4_sp1_tp2                fp32 w8=95a271
dp4_sp1_tp2                fp64 w8=03285a
dp4_sp1_tp2_mean           bf16 w8=0db765
dp4_sp1_tp2_mean           fp16 w8=b8bd88
dp4_sp1_tp2_mean           fp32 w8=7411d5
dp4_sp1_tp2_mean           fp64 w8=8f5f1a
dp4_sp2_tp1                bf16 w8=b67f16
dp4_sp2_tp1                fp16 w8=df3a77
dp4_sp2_tp1                fp32 w8=23256e
dp4_sp2_tp1                fp64 w8=fd3854
dp4_sp2_tp1_mean           bf16 w8=ddb8bb
dp4_sp2_tp1_mean           fp16 w8=35c731
dp4_sp2_tp1_mean           fp32 w8=9c289a
dp4_sp2_tp1_mean           fp64 w8=56cd72
dp8_sp1_tp1                bf16 w8=be1893
dp8_sp1_tp1                fp16 w8=89c83e
dp8_sp1_tp1                fp32 w8=f70d13
dp8_sp1_tp1                fp64 w8=352f98
dp8_sp1_tp1_mean           bf16 w8=28e4f7
dp8_sp1_tp1_mean           fp16 w8=99b070
dp8_sp1_tp1_mean           fp32 w8=007d67
dp8_sp1_tp1_mean           fp64 w8=c151d5
edge_peak                  bf16 w1=b23aa5 w2=2ffb6f w3=e6bdbf w4=25037b w8=c4f74d
edge_peak                  fp16 w1=7878b7 w2=52c875 w3=eda16c w4=95bba4 w8=510c4c
edge_peak                  fp32 w1=220078 w2=f6826e w3=d232e9 w4=b31c8e w8=960a3a
edge_peak                  fp64 w1=b08dd0 w2=ad4d7c w3=205543 w4=d5cb34 w8=5de582
edge_targets               bf16 w1=c8a785 w2=4ee025 w3=82d5b4 w4=57e279 w8=1839fb
edge_targets               fp16 w1=2aa411 w2=42687b w3=cb78a9 w4=444f03 w8=0e92df
edge_targets               fp32 w1=6b7265 w2=7706fa w3=126544 w4=363edd w8=5e8bc1
edge_targets               fp64 w1=6ac907 w2=a4cbe3 w3=c0a6de w4=c68cc6 w8=28b801
empty_first                bf16 w2=f76c3c w3=d0c390 w4=7f9bcb w8=2186f3
empty_first                fp16 w2=5f373b w3=042b30 w4=4f393a w8=eabb22
empty_first                fp32 w2=0eb246 w3=a1eac4 w4=ed77f1 w8=e713ad
empty_first                fp64 w2=f493f0 w3=883f78 w4=66d8d1 w8=34f447
empty_last                 bf16 w2=cf9622 w3=673cc7 w4=8fec8e w8=2745e2
empty_last                 fp16 w2=e55066 w3=d1d052 w4=9ca2b4 w8=cd7e20
empty_last                 fp32 w2=0fa3a0 w3=3dc41f w4=a09c5a w8=35ea6d
empty_last                 fp64 w2=1817c5 w3=ae7818 w4=5e63b0 w8=564bde
every_option               bf16 w1=b266fd w1of2=66f12b w1of3=a5af92 w1of4=3b0480 w1of8=3176ac w2=9d0700 w2of4=8aacdb w2of4s=8aacdb w2of8=ad88dc w2of8s=ad88dc w3=51f59d w4=f29e92 w4of8=4aa621 w4of8s=4aa621 w8=1ba431
every_option               fp16 w1=2da996 w1of2=1ec4ef w1of3=19ee97 w1of4=454c52 w1of8=6525a0 w2=037098 w2of4=285cf5 w2of4s=285cf5 w2of8=74c182 w2of8s=74c182 w3=f8fe42 w4=aec9a1 w4of8=d9a757 w4of8s=d9a757 w8=daa9b7
every_option               fp32 w1=18fb74 w1of2=1e6a5a w1of3=ebc4d9 w1of4=25185d w1of8=ffb8c7 w2=0828ab w2of4=809d2c w2of4s=809d2c w2of8=44caad w2of8s=44caad w3=6f048a w4=739f88 w4of8=a6f6a0 w4of8s=a6f6a0 w8=37ffb1
every_option               fp64 w1=2438b1 w1of2=7df1cc w1of3=b73463 w1of4=8b05db w1of8=f1da87 w2=21aaba w2of4=0c8ec4 w2of4s=0c8ec4 w2of8=29b0a2 w2of8s=29b0a2 w3=4dd122 w4=72165e w4of8=8d383c w4of8s=8d383c w8=f2bdf5
first_rank_targets         bf16 w1=297c14 w2=549613 w3=52b124 w4=34f183 w8=022b0f
first_rank_targets         fp16 w1=41bdc5 w2=1f5c0a w3=45c445 w4=3c8a81 w8=4c3d03
first_rank_targets         fp32 w1=3358d1 w2=f6a17a w3=6483bb w4=4fe2af w8=1f018b
first_rank_targets         fp64 w1=d4d742 w2=1869f0 w3=1a35af w4=d6662b w8=c5b4d3
flat                       bf16 w1=ab909c w2=e369b3 w3=2952fb w4=5ef611 w8=aecf56
flat                       fp16 w1=c90039 w2=6582d1 w3=a6bb13 w4=378ec4 w8=a1b4c3
flat                       fp32 w1=ca61d8 w2=b153ce w3=a19a1f w4=5d4b83 w8=24eb19
flat                       fp64 w1=5fc971 w2=0ab546 w3=e2a154 w4=357f61 w8=4aa999
flat_tail                  bf16 w1=9b9947 w2=140f09 w3=7cbe0f w4=fee8d3 w8=cff9d7
flat_tail                  fp16 w1=5e213a w2=20970e w3=093597 w4=77e1b2 w8=84d2fb
flat_tail                  fp32 w1=0be848 w2=e53c20 w3=51d95f w4=49e4e8 w8=4b4403
flat_tail                  fp64 w1=9326bc w2=e469eb w3=1bbe77 w4=0ba46c w8=c2feb0
frozen                     bf16 w1=e893da w2=964033 w3=fed2c5 w4=95d055 w8=92cb0d
frozen                     fp16 w1=6cdda9 w2=575b70 w3=ff80d8 w4=b23362 w8=9a9cbf
frozen                     fp32 w1=17d934 w2=993253 w3=66c31e w4=05c3fd w8=0355be
frozen                     fp64 w1=f77a87 w2=f69ef6 w3=b76596 w4=7781ea w8=658c4d
ignored                    bf16 w1=5829f3 w2=23120d w3=b211bd w4=b13434 w8=2c1574
ignored                    fp16 w1=65b9a7 w2=40bf7e w3=14ea4e w4=b4a4a9 w8=673c44
ignored                    fp32 w1=64f8eb w2=4e5b9b w3=73e759 w4=9de877 w8=9809c1
ignored                    fp64 w1=40ce83 w2=6c5b66 w3=4a772a w4=990b69 w8=1eb7b6
ignored_all                bf16 w1=9fafff w2=57a3c5 w3=4b3a56 w4=a18bc1 w8=43fee3
ignored_all                fp16 w1=444ae7 w2=b9e078 w3=bc6cef w4=791283 w8=c96645
ignored_all                fp32 w1=8642ce w2=28cebf w3=e70781 w4=8d3f90 w8=44ff67
ignored_all                fp64 w1=fca749 w2=da5f37 w3=efa7e6 w4=9355f4 w8=ab74c3
ignored_all_sum            bf16 w1=279c48 w2=4978a3 w3=744db6 w4=97ecf8 w8=1280ed
ignored_all_sum            fp16 w1=8f2e51 w2=b378ed w3=350acd w4=721f8c w8=05cb82
ignored_all_sum            fp32 w1=48fba2 w2=3b2074 w3=d76d64 w4=fa1fd7 w8=720c76
ignored_all_sum            fp64 w1=4660d6 w2=3fb701 w3=d63687 w4=952e74 w8=8b8824
ignored_class_0            bf16 w1=3dd81a w2=c15c19 w3=a0d6e5 w4=31d696 w8=b00f83
ignored_class_0            fp16 w1=5cf55f w2=6d9657 w3=e20f8d w4=c362e5 w8=3aa13a
ignored_class_0            fp32 w1=e46d4b w2=1ecd9e w3=ddc6b2 w4=74fbdb w8=c67f98
ignored_class_0            fp64 w1=bb31c3 w2=54e057 w3=361e48 w4=14ce3a w8=1a3681
ignored_class_7            bf16 w1=be9043 w2=cca4b2 w3=8abc15 w4=2315f9 w8=c9d56e
ignored_class_7            fp16 w1=877838 w2=88aaee w3=d060c4 w4=f482d0 w8=30d801
ignored_class_7            fp32 w1=5a1bc0 w2=d17096 w3=4226d6 w4=96ad0f w8=6ba930
ignored_class_7            fp64 w1=5ffb15 w2=a43ba5 w3=028a79 w4=f970e7 w8=dde602
ignored_half               bf16 w1=c2ea49 w2=e30ddd w3=e40f97 w4=035e00 w8=9fa070
ignored_half               fp16 w1=1ca70a w2=2899cc w3=764614 w4=16f80c w8=6d2eb2
ignored_half               fp32 w1=c8d0a7 w2=c9f09b w3=7b3e22 w4=78a15d w8=0cc7e7
ignored_half               fp64 w1=db1ed4 w2=9bb977 w3=92e71f w4=db8421 w8=5977ba
ignored_mean               bf16 w1=9c4687 w2=d564e3 w3=11912a w4=ce6653 w8=6b5a5b
ignored_mean               fp16 w1=584925 w2=eb5df8 w3=e25e71 w4=3a3ded w8=f44955
ignored_mean               fp32 w1=087c48 w2=9d6da0 w3=31675d w4=0dbfe2 w8=43a031
ignored_mean               fp64 w1=216236 w2=56c7cb w3=964893 w4=204ce6 w8=d5c31b
ignored_past_the_end       bf16 w1=4753de w2=02f759 w3=ebd54f w4=48c9e9 w8=9421b1
ignored_past_the_end       fp16 w1=a0b526 w2=c28ddd w3=60f3c1 w4=560f24 w8=2b8401
ignored_past_the_end       fp32 w1=7d4a09 w2=959c35 w3=694eba w4=d1a22e w8=93f71b
ignored_past_the_end       fp64 w1=3b8374 w2=01b0be w3=5cd75c w4=507261 w8=d36e94
ignored_sum                bf16 w1=7effda w2=51314c w3=c31c01 w4=b66210 w8=c6f89c
ignored_sum                fp16 w1=2dfd20 w2=5218f0 w3=896985 w4=df1210 w8=35632d
ignored_sum                fp32 w1=7c7551 w2=47312f w3=366f0c w4=b93477 w8=3228af
ignored_sum                fp64 w1=3c978f w2=65099d w3=45573a w4=0ff36a w8=2626fa
int32_targets              bf16 w1=d0ca15 w2=e9c79a w3=04e3fd w4=3e4c5d w8=7f1c7a
int32_targets              fp16 w1=2b8381 w2=98c3e9 w3=736730 w4=fbab70 w8=2602ec
int32_targets              fp32 w1=695a97 w2=44e6b8 w3=60fca9 w4=058422 w8=f92119
int32_targets              fp64 w1=429f9a w2=c4a442 w3=332933 w4=dda5de w8=4603c2
last_rank_targets          bf16 w1=18316f w2=aba978 w3=236189 w4=5c431a w8=21a52c
last_rank_targets          fp16 w1=dbed8a w2=3ddafb w3=4615d2 w4=21a23a w8=8f93b7
last_rank_targets          fp32 w1=db2d89 w2=5c1b8a w3=a1e083 w4=35f61b w8=addecb
last_rank_targets          fp64 w1=2fa733 w2=164738 w3=94f12c w4=b62bf5 w8=faca11
logits_2d                  bf16 w1=0db737 w2=c74e17 w3=30d073 w4=1f2982 w8=3944fa
logits_2d                  fp16 w1=d10bc4 w2=647cf8 w3=1f7ee4 w4=a1fec5 w8=21e134
logits_2d                  fp32 w1=432f87 w2=39c036 w3=5c63e7 w4=68eed1 w8=5cec00
logits_2d                  fp64 w1=88b0c0 w2=57b5fc w3=0ca1de w4=a071c9 w8=9ae6be
logits_4d                  bf16 w1=c94ab0 w2=2c8b9e w3=524bc5 w4=307da5 w8=c491b8
logits_4d                  fp16 w1=d3c4f3 w2=0e8e9d w3=30db03 w4=fdd43a w8=1b3e54
logits_4d                  fp32 w1=1b0c3a w2=285c63 w3=55a588 w4=f6459c w8=75f948
logits_4d                  fp64 w1=d4afed w2=27782d w3=6fcd76 w4=df4438 w8=e49c4f
losing_targets             bf16 w1=7db9e9 w2=983981 w3=83380e w4=84052e w8=035680
losing_targets             fp16 w1=cc660b w2=0ac998 w3=6acf13 w4=bb9acf w8=7eacae
losing_targets             fp32 w1=eed0e2 w2=1a2dd9 w3=01c7cf w4=0985dd w8=41ca76
losing_targets             fp64 w1=ffbb30 w2=d15db3 w3=c7c2bf w4=71edb4 w8=31dbcc
loss_scale                 bf16 w1=8ddc6b w2=6b5cc1 w3=643279 w4=dea83b w8=875d6e
loss_scale                 fp16 w1=18b292 w2=9f89b1 w3=e74963 w4=6f5956 w8=423dc7
loss_scale                 fp32 w1=90fdc7 w2=563a33 w3=55cb16 w4=3e804a w8=779d6b
loss_scale                 fp64 w1=906b58 w2=2069c1 w3=bbe871 w4=71031a w8=72c840
lowest_columns             bf16 w1=ed873b w2=85e87d w3=e3defa w4=7d9b0e w8=b89ffd
lowest_columns             fp16 w1=d641f7 w2=cf3d87 w3=838716 w4=be1cb2 w8=9e4c43
lowest_columns             fp32 w1=d454a2 w2=2da7a4 w3=ae5f02 w4=cf7fbf w8=d05eec
lowest_columns             fp64 w1=2f0d70 w2=c1307a w3=9326c8 w4=b3128b w8=919bd9
many_tokens                bf16 w1=1530b1 w2=703b86 w3=5f2830 w4=1c1568 w8=45509d
many_tokens                fp16 w1=e569a5 w2=200934 w3=e5ae96 w4=370161 w8=bc0f98
many_tokens                fp32 w1=2b65e4 w2=fbadd0 w3=45098e w4=d26e0c w8=5c77ad
many_tokens                fp64 w1=0e977d w2=3da049 w3=6164d6 w4=94f8ef w8=093105
many_tokens_mean           bf16 w1=75d869 w2=566623 w3=3b1380 w4=ca1451 w8=ae3ae8
many_tokens_mean           fp16 w1=1f2b0c w2=c26026 w3=c33248 w4=16e688 w8=973de8
many_tokens_mean           fp32 w1=2676b5 w2=a1dd3b w3=d44798 w4=4b2867 w8=2c155f
many_tokens_mean           fp64 w1=755ac0 w2=a6a17f w3=c1b551 w4=8356a1 w8=acdeb7
masked_blocks              bf16 w1=63683a w2=9e2237 w3=25e000 w4=936506 w8=ccc727
masked_blocks              fp16 w1=7768d8 w2=c558be w3=1c5e49 w4=2fec71 w8=d82ee1
masked_blocks              fp32 w1=cde7ee w2=e60c7e w3=c05c12 w4=a64e5a w8=1374e0
masked_blocks              fp64 w1=4347ce w2=7eebd3 w3=137fd9 w4=f770f0 w8=654ee6
masked_columns             bf16 w1=b79e2a w2=6bd4a3 w3=ef71c6 w4=ece580 w8=f8bb6f
masked_columns             fp16 w1=5b88bd w2=2b5b8f w3=fd17b7 w4=93982a w8=e19e6c
masked_columns             fp32 w1=8115fa w2=770d83 w3=5dd83b w4=1f8472 w8=9c3719
masked_columns             fp64 w1=f876f9 w2=95c9b6 w3=aac692 w4=3b10a2 w8=974ddf
masked_shard               bf16 w1=bf5c94 w2=62c0aa w3=7e2299 w4=5a74ff w8=d22870
masked_shard               fp16 w1=1ff1ef w2=6ef90f w3=41ce52 w4=9918ac w8=b2cecc
masked_shard               fp32 w1=6d3103 w2=18c486 w3=c74bba w4=e65736 w8=358953
masked_shard               fp64 w1=74805a w2=484c16 w3=b7e0e2 w4=f8695a w8=e7fbc4
masked_shard_far_down      bf16 w1=705414 w2=88b26e w3=b368ff w4=998eb7 w8=075354
masked_shard_far_down      fp16 w1=e92bf3 w2=fc281b w3=7fcf3a w4=04f9cd w8=4f44b6
masked_shard_far_down      fp32 w1=4017a7 w2=021119 w3=7d7731 w4=9057f8 w8=2e94b6
masked_shard_far_down      fp64 w1=aed993 w2=2fd73a w3=c794f8 w4=b847a3 w8=3c4a81
mean                       bf16 w1=412dab w2=384b1c w3=7e631e w4=584765 w8=eb06bb
mean                       fp16 w1=e30213 w2=db29e8 w3=2cf28c w4=4888dc w8=18b528
mean                       fp32 w1=7e4e65 w2=fce65d w3=8ee80e w4=90c2a3 w8=e05206
mean                       fp64 w1=7583a7 w2=192323 w3=9fdc76 w4=1ff821 w8=974524
mixed_00                   bf16 w1=a882df w2=ca1048 w3=dfe677 w4=17c445 w8=0a8ada
mixed_00                   fp16 w1=9cecd7 w2=c1b298 w3=8a82c4 w4=ed5054 w8=2c49bf
mixed_00                   fp32 w1=938c16 w2=28340a w3=9e89f3 w4=db0b6a w8=b34763
mixed_00                   fp64 w1=f8c8a3 w2=81e015 w3=fcf91b w4=95faf5 w8=42ddd4
mixed_01                   bf16 w1=914ae4 w2=260d72 w3=2381b5 w4=e288a3 w8=3f9dd7
mixed_01                   fp16 w1=8046ee w2=2ffc29 w3=1395d6 w4=a75c6b w8=dbadbe
mixed_01                   fp32 w1=e445a6 w2=f4fc19 w3=74a17b w4=b51905 w8=fef47f
mixed_01                   fp64 w1=55b53b w2=cbf0dd w3=8a938e w4=efa248 w8=c77da3
mixed_02                   bf16 w1=d1554f w2=24d92c w3=e00271 w4=9272c7 w8=51cf07
mixed_02                   fp16 w1=8ca13b w2=ad5a14 w3=7cad9a w4=ee5ec4 w8=47d62e
mixed_02                   fp32 w1=e01339 w2=faffb9 w3=fc60e2 w4=b03f87 w8=cb966a
mixed_02                   fp64 w1=22f328 w2=9b59a6 w3=42754e w4=7bf25a w8=966cee
mixed_03                   bf16 w1=9820de w2=c8e6c3 w3=a00b72 w4=1a4a9b w8=351e2a
mixed_03                   fp16 w1=9fddab w2=b88b76 w3=6a40cf w4=dc405b w8=e64518
mixed_03                   fp32 w1=33ba32 w2=ad581a w3=af7578 w4=92b11d w8=35a445
mixed_03                   fp64 w1=b3e711 w2=980711 w3=ae741b w4=b71471 w8=5b5a10
mixed_04                   bf16 w1=c234df w2=895032 w3=c1ef6b w4=aa741b w8=38ebae
mixed_04                   fp16 w1=991727 w2=66bbb6 w3=ed4de0 w4=1649b6 w8=3b48be
mixed_04                   fp32 w1=20ef6f w2=afd3cc w3=fbda2d w4=295258 w8=99a6f7
mixed_04                   fp64 w1=fa27a5 w2=c1d0d3 w3=f9747b w4=27ec5c w8=4ba815
mixed_05                   bf16 w1=242a7f w2=a7d5d8 w3=851327 w4=bdea23 w8=4a2228
mixed_05                   fp16 w1=d54d40 w2=0600a5 w3=d02da8 w4=364016 w8=572055
mixed_05                   fp32 w1=0ae885 w2=92eeb8 w3=3f90e8 w4=e5e2e7 w8=fc23ce
mixed_05                   fp64 w1=becbfd w2=97ca1f w3=6b7362 w4=bd79df w8=c69123
mixed_06                   bf16 w1=f24410 w2=9185ac w3=804037 w4=96163e w8=1fea03
mixed_06                   fp16 w1=124e95 w2=cb5450 w3=dff2a9 w4=36baff w8=82b46b
mixed_06                   fp32 w1=fa1a95 w2=cb5edb w3=39b941 w4=0791e1 w8=56ff54
mixed_06                   fp64 w1=8d9f93 w2=6150f3 w3=8ba51f w4=dd910e w8=2892c0
mixed_07                   bf16 w1=ea4bd3 w2=18ba73 w3=7da07c w4=ed7ac3 w8=1a1826
mixed_07                   fp16 w1=fa64c4 w2=082d36 w3=baccd4 w4=438247 w8=aaae6f
mixed_07                   fp32 w1=8bca9a w2=edddef w3=b670c4 w4=b544f7 w8=73cfb7
mixed_07                   fp64 w1=95861e w2=c579ee w3=ec45ec w4=f5330e w8=6442b3
mixed_08                   bf16 w1=5d1c12 w2=a0e5b2 w3=054fe5 w4=bc0100 w8=e7d42a
mixed_08                   fp16 w1=ff9d3b w2=29ad15 w3=71be26 w4=5669f4 w8=4b98e6
mixed_08                   fp32 w1=a81d90 w2=cba053 w3=907a98 w4=7d27ac w8=f152df
mixed_08                   fp64 w1=36e5bc w2=7efce9 w3=2f7143 w4=d0051e w8=877f58
mixed_09                   bf16 w1=c02ae3 w2=99500c w3=f6dfd4 w4=cdbbe1 w8=fd5960
mixed_09                   fp16 w1=f74969 w2=f9d0de w3=686016 w4=6b2cb2 w8=f3ad15
mixed_09                   fp32 w1=7e8a93 w2=6df615 w3=f47ca7 w4=878d50 w8=f83985
mixed_09                   fp64 w1=61bd97 w2=a4f068 w3=37e432 w4=3ba423 w8=58e5fd
mixed_10                   bf16 w1=c3b527 w2=650313 w3=d95620 w4=2a5370 w8=91f4eb
mixed_10                   fp16 w1=7322d2 w2=757dd2 w3=e3af18 w4=1848fc w8=3d61aa
mixed_10                   fp32 w1=3f8663 w2=2c4599 w3=6dc148 w4=ca3e74 w8=1b2488
mixed_10                   fp64 w1=941951 w2=eca8a0 w3=b2e7a4 w4=13840d w8=fa5fb9
mixed_11                   bf16 w1=9a3671 w2=153cc4 w3=76fdf0 w4=783b6b w8=95877e
mixed_11                   fp16 w1=ba1ad4 w2=9f4970 w3=dfd3fe w4=502b76 w8=c59e97
mixed_11                   fp32 w1=901176 w2=ea8f4d w3=417ede w4=50ffea w8=c9e3d0
mixed_11                   fp64 w1=16f0b7 w2=00f78a w3=620533 w4=7ec84a w8=dea3fa
mixed_12                   bf16 w1=2f5e9e w2=f81107 w3=11c966 w4=5fdcde w8=c21afe
mixed_12                   fp16 w1=50ce2c w2=85e2aa w3=3ed58e w4=1d75ce w8=9be3c8
mixed_12                   fp32 w1=c05fc6 w2=8d1066 w3=30ca28 w4=3dfefd w8=caa7ce
mixed_12                   fp64 w1=539069 w2=846cee w3=92ca58 w4=99a605 w8=4db0c4
mixed_13                   bf16 w1=cdfceb w2=605987 w3=d518cd w4=1f2579 w8=a2b9e7
mixed_13                   fp16 w1=9ff6a6 w2=9fa35f w3=cba934 w4=c2fca1 w8=6f948c
mixed_13                   fp32 w1=775f81 w2=c6c80f w3=dab8ca w4=f18fa3 w8=d67fb7
mixed_13                   fp64 w1=cff42d w2=82a600 w3=d4080f w4=a558ed w8=7ed944
mixed_14                   bf16 w1=051c5e w2=9ccd5c w3=7caf35 w4=aa01e6 w8=c6e5eb
mixed_14                   fp16 w1=7ca6ca w2=fd3a92 w3=6753a2 w4=27ed46 w8=8ee731
mixed_14                   fp32 w1=c2da83 w2=fc2e0c w3=4d7a5a w4=08077e w8=af7e13
mixed_14                   fp64 w1=82890f w2=e492ff w3=84a9e9 w4=0def6d w8=0691c5
mixed_15                   bf16 w1=99922b w2=e17ec7 w3=82f881 w4=491aca w8=7edc5b
mixed_15                   fp16 w1=3742b9 w2=73c97b w3=0c2a7e w4=70bc8e w8=3e23a1
mixed_15                   fp32 w1=224c70 w2=b2eb10 w3=2895a6 w4=b4fab8 w8=9e9ed9
mixed_15                   fp64 w1=4945cf w2=a3aa31 w3=c8f34a w4=8419ed w8=eba4bd
mixed_16                   bf16 w1=a7ef07 w2=fc2a7c w3=07e70f w4=e7cf88 w8=bd9de0
mixed_16                   fp16 w1=41edb4 w2=6b0e8d w3=069bde w4=389b5f w8=09dd9f
mixed_16                   fp32 w1=9c0998 w2=36811c w3=1ddc7f w4=2f7aee w8=476a6a
mixed_16                   fp64 w1=997b70 w2=93d882 w3=6dff7b w4=34df91 w8=a1a4c0
mixed_17                   bf16 w1=72b20a w2=96f82a w3=0e6105 w4=a666f3 w8=711947
mixed_17                   fp16 w1=a20982 w2=8e486e w3=9a97bc w4=f7e216 w8=5ea80c
mixed_17                   fp32 w1=86cf34 w2=cbe2a7 w3=7778cd w4=7197f0 w8=ae01f6
mixed_17                   fp64 w1=2b4ae5 w2=24a8f1 w3=c1dec3 w4=3b7511 w8=b28a12
mixed_18                   bf16 w1=aa7b3a w2=729c42 w3=194285 w4=e52da7 w8=85b57b
mixed_18                   fp16 w1=a73c26 w2=b067a3 w3=a20fca w4=5cf699 w8=93d59a
mixed_18                   fp32 w1=f4ca7f w2=497588 w3=50a137 w4=e1f9ab w8=d2db2d
mixed_18                   fp64 w1=f86ab2 w2=732ad9 w3=df4c10 w4=e28fbf w8=025fa0
mixed_19                   bf16 w1=690f70 w2=e7f755 w3=78ce94 w4=eabb3d w8=643cb7
mixed_19                   fp16 w1=c876c5 w2=9873f2 w3=26682c w4=a2906d w8=25fefc
mixed_19                   fp32 w1=c94fc1 w2=17b64c w3=386fe3 w4=506649 w8=0e8677
mixed_19                   fp64 w1=30096e w2=370c74 w3=7c647e w4=24a863 w8=692122
mixed_20                   bf16 w1=7f3302 w2=93157e w3=4942f1 w4=3cefd3 w8=6a42c2
mixed_20                   fp16 w1=17d18c w2=0d3934 w3=2f7c4e w4=c33a5f w8=3b12e2
mixed_20                   fp32 w1=666fed w2=554825 w3=7a1197 w4=6f0d90 w8=fb65dc
mixed_20                   fp64 w1=69032a w2=46c49a w3=62d474 w4=4a906c w8=147006
mixed_21                   bf16 w1=0696c1 w2=4a15c3 w3=acc20b w4=faf8f9 w8=ee746e
mixed_21                   fp16 w1=cac50f w2=a3e022 w3=80ae07 w4=0bad31 w8=e77e07
mixed_21                   fp32 w1=f6f14a w2=d6b57c w3=221b38 w4=c19886 w8=6ea093
mixed_21                   fp64 w1=f104a6 w2=393b58 w3=b36975 w4=ee5bc1 w8=076049
mixed_22                   bf16 w1=a36054 w2=e70b2a w3=2b6714 w4=d77e20 w8=343077
mixed_22                   fp16 w1=0e1b43 w2=03219a w3=5305e5 w4=746f75 w8=4c70d4
mixed_22                   fp32 w1=49e6e8 w2=e97af8 w3=88bf1c w4=7f0508 w8=2e93bd
mixed_22                   fp64 w1=77b787 w2=adc535 w3=75bd09 w4=89ec62 w8=29272f
mixed_23                   bf16 w1=9dcbff w2=a48f14 w3=fdf274 w4=304153 w8=78828e
mixed_23                   fp16 w1=da44e6 w2=f45007 w3=cd3979 w4=7c611a w8=2d4291
mixed_23                   fp32 w1=5ad79c w2=76654a w3=18c54b w4=190aaf w8=51ec1b
mixed_23                   fp64 w1=5f81d6 w2=743994 w3=f2328e w4=e6119e w8=3d491d
mixed_24                   bf16 w1=bad7b3 w2=be06cd w3=54b77b w4=3bdec7 w8=bbff3f
mixed_24                   fp16 w1=d95acf w2=acd1e2 w3=132cb6 w4=edef1d w8=1bdca3
mixed_24                   fp32 w1=8087dc w2=2b971c w3=314fab w4=fccaf0 w8=eb4dcb
mixed_24                   fp64 w1=50fb88 w2=958af9 w3=e4946e w4=3df92b w8=ee6071
mixed_25                   bf16 w1=c08ad7 w2=21badd w3=af7265 w4=5ccab1 w8=6b77c7
mixed_25                   fp16 w1=7a29bc w2=485219 w3=b8bd9b w4=c6dbdc w8=5d494d
mixed_25                   fp32 w1=cad853 w2=7226ac w3=df18dd w4=e01017 w8=be0fab
mixed_25                   fp64 w1=f1bca5 w2=20fa0e w3=25771e w4=ee08f1 w8=d8db48
mixed_26                   bf16 w1=f41c54 w2=bd9724 w3=078cba w4=47cdfb w8=288bdc
mixed_26                   fp16 w1=51e1bf w2=164a85 w3=383bab w4=bc1247 w8=2085d9
mixed_26                   fp32 w1=bc1883 w2=dc09d2 w3=30d7ad w4=a49b90 w8=eecb33
mixed_26                   fp64 w1=52d03b w2=918c4f w3=58c41f w4=bf9b17 w8=59b315
mixed_27                   bf16 w1=e2cc72 w2=7488d5 w3=9b8595 w4=4df081 w8=7d5dec
mixed_27                   fp16 w1=c95958 w2=e1454a w3=4fbe0b w4=132641 w8=e1349b
mixed_27                   fp32 w1=8d0cde w2=fb2cf9 w3=d91914 w4=2de5a6 w8=7e3748
mixed_27                   fp64 w1=46dc9d w2=e047e0 w3=78bf33 w4=a2cfa7 w8=0789e7
mixed_28                   bf16 w1=73fbf6 w2=5c2c10 w3=631937 w4=81662d w8=450848
mixed_28                   fp16 w1=d4855e w2=501238 w3=c098d8 w4=1a85ba w8=29c3f9
mixed_28                   fp32 w1=b4679f w2=d9e6f0 w3=545e44 w4=45d4f9 w8=6a9ecb
mixed_28                   fp64 w1=c63297 w2=c9578d w3=042fc8 w4=761a92 w8=439cb3
mixed_29                   bf16 w1=02b23c w2=a43b5e w3=ef8c53 w4=c3a54c w8=ef8e91
mixed_29                   fp16 w1=3a1920 w2=d63f80 w3=3a1f8e w4=75c125 w8=254c4b
mixed_29                   fp32 w1=daaf68 w2=1aa774 w3=879f82 w4=9036e7 w8=d6c92b
mixed_29                   fp64 w1=412527 w2=a3dde8 w3=1f5f8e w4=57925b w8=3e9cd0
mixed_30                   bf16 w1=b429db w2=e70d5e w3=b44c30 w4=eb1310 w8=a895e4
mixed_30                   fp16 w1=0d2ff7 w2=b12036 w3=23773b w4=f75896 w8=8a17ff
mixed_30                   fp32 w1=5188b5 w2=25408f w3=bc87af w4=d9d24b w8=42a90e
mixed_30                   fp64 w1=69216c w2=7f5dac w3=d8ae5c w4=92d5bb w8=565a99
mixed_31                   bf16 w1=7a4c57 w2=29fc25 w3=ac7327 w4=b86004 w8=2c6594
mixed_31                   fp16 w1=a60404 w2=4212b6 w3=8bcf4e w4=8994c9 w8=dad3f5
mixed_31                   fp32 w1=cff6be w2=6c2f8d w3=2bfd3f w4=0be476 w8=84bff8
mixed_31                   fp64 w1=fb336d w2=d02504 w3=b0ac78 w4=cb3f6f w8=20ce63
mixed_32                   bf16 w1=214ab1 w2=cbe540 w3=9edbe3 w4=448351 w8=1fb1d8
mixed_32                   fp16 w1=ae38a0 w2=f8129f w3=671367 w4=b9157b w8=ba5702
mixed_32                   fp32 w1=5dfcf1 w2=670212 w3=6a96f2 w4=786f44 w8=61155a
mixed_32                   fp64 w1=f7886d w2=5276f5 w3=127c6a w4=d7f1a5 w8=65da35
mixed_33                   bf16 w1=868aab w2=fb8e02 w3=87bf6d w4=e9a2ae w8=0b65a0
mixed_33                   fp16 w1=634f94 w2=e8478d w3=0a7889 w4=127589 w8=d07a8d
mixed_33                   fp32 w1=54e030 w2=c9714b w3=fe231b w4=be35d8 w8=efaea3
mixed_33                   fp64 w1=6e243a w2=eded73 w3=d1c8b6 w4=c4cf98 w8=748aef
mixed_34                   bf16 w1=60cd25 w2=6350ea w3=db2fe8 w4=07b471 w8=8af274
mixed_34                   fp16 w1=ac8f13 w2=f91959 w3=a75ea8 w4=63657b w8=b767eb
mixed_34                   fp32 w1=c4a7c2 w2=9e8574 w3=a8d8dd w4=74060c w8=ce538f
mixed_34                   fp64 w1=187a16 w2=6bc57e w3=db406a w4=41ce81 w8=ccefea
mixed_35                   bf16 w1=2b1557 w2=142c67 w3=a26b9c w4=44bfea w8=586e05
mixed_35                   fp16 w1=96de30 w2=ac5fe8 w3=0975b0 w4=2883b2 w8=9faa26
mixed_35                   fp32 w1=e04143 w2=ad7eac w3=06a48a w4=c31081 w8=92ec1b
mixed_35                   fp64 w1=b806a6 w2=6767f3 w3=e94dad w4=c4abd0 w8=2f97f5
mixed_36                   bf16 w1=bb57a4 w2=80b8e6 w3=7db9ad w4=02aed3 w8=3418f0
mixed_36                   fp16 w1=2bf2b5 w2=88c597 w3=70f495 w4=1f1e39 w8=44a01c
mixed_36                   fp32 w1=16be74 w2=8eb045 w3=759893 w4=080505 w8=33d928
mixed_36                   fp64 w1=f93d88 w2=32c688 w3=f84fba w4=1e0c74 w8=3a6f9d
mixed_37                   bf16 w1=565632 w2=66a6af w3=e3f4e5 w4=282c07 w8=5ef283
mixed_37                   fp16 w1=522ec9 w2=7ea3a0 w3=f01d99 w4=0e3f1f w8=cd03f0
mixed_37                   fp32 w1=624804 w2=4bae13 w3=a96b06 w4=cfb76f w8=5ff3f6
mixed_37                   fp64 w1=40491c w2=e377f1 w3=d87bab w4=f67068 w8=9f14ca
mixed_38                   bf16 w1=5e463a w2=57ed9b w3=f6e944 w4=019774 w8=c64440
mixed_38                   fp16 w1=5525fe w2=97ed61 w3=5d0a94 w4=b23d5a w8=87e002
mixed_38                   fp32 w1=b3ac31 w2=5565e9 w3=2d3232 w4=b37fef w8=cffb43
mixed_38                   fp64 w1=b1cbbc w2=6427ea w3=fb783e w4=2afba0 w8=0cbee2
mixed_39                   bf16 w1=ac9dfa w2=9b3e34 w3=91f16f w4=b3420a w8=7029a4
mixed_39                   fp16 w1=31d90f w2=c5e84d w3=0d31da w4=218bd2 w8=7569f1
mixed_39                   fp32 w1=5c45d8 w2=0b9e8b w3=7a32cd w4=4f4e55 w8=e14cb6
mixed_39                   fp64 w1=bf7dbe w2=a86d1a w3=7a30f2 w4=267e4b w8=736edb
mixed_40                   bf16 w1=dabfca w2=2fe981 w3=7bfb15 w4=248f84 w8=ba4338
mixed_40                   fp16 w1=c1764d w2=efd5eb w3=dfb7ce w4=021309 w8=dda432
mixed_40                   fp32 w1=018330 w2=c5adf4 w3=a2edab w4=aac0ab w8=ffb04b
mixed_40                   fp64 w1=126ef1 w2=8baf51 w3=a6d14d w4=c8b88e w8=057e1e
mixed_41                   bf16 w1=60e6ee w2=4374f2 w3=ed4f8f w4=b2c717 w8=76020a
mixed_41                   fp16 w1=7bbe38 w2=b2690f w3=f3429d w4=83156f w8=898042
mixed_41                   fp32 w1=04b336 w2=815fcf w3=171715 w4=30301a w8=7591cc
mixed_41                   fp64 w1=d9f604 w2=6e69ca w3=76e63f w4=919181 w8=975c4c
mixed_42                   bf16 w1=17acb6 w2=41c553 w3=5ff5cb w4=a72b48 w8=fbc962
mixed_42                   fp16 w1=682e10 w2=2032d3 w3=dc6bb8 w4=b8f525 w8=79b556
mixed_42                   fp32 w1=d54262 w2=9b3fa7 w3=ad9813 w4=98d751 w8=c72743
mixed_42                   fp64 w1=3ec31b w2=9f483a w3=a23e4b w4=b6ce87 w8=8ef5f7
mixed_43                   bf16 w1=b47641 w2=ac2a8d w3=bbe39b w4=e2cfb2 w8=9a1e2a
mixed_43                   fp16 w1=98d646 w2=26b354 w3=5886c5 w4=34351e w8=e36c95
mixed_43                   fp32 w1=66cceb w2=52bce5 w3=e107b5 w4=334750 w8=59b7b4
mixed_43                   fp64 w1=37591d w2=e867a5 w3=0e88c8 w4=734db0 w8=10d92b
no_grad                    bf16 w1=14b76d w2=738d65 w3=929958 w4=01a52a w8=80a854
no_grad                    fp16 w1=018f3f w2=27849f w3=c31bfc w4=172060 w8=2203e7
no_grad                    fp32 w1=e02811 w2=963e60 w3=9bec76 w4=c35889 w8=f77383
no_grad                    fp64 w1=bce547 w2=2dac7e w3=130892 w4=b2e2ed w8=12dc41
no_tokens                  bf16 w1=e33778 w2=be83f2 w3=77d9be w4=d01570 w8=c14cd7
no_tokens                  fp16 w1=eedb3e w2=7d5f13 w3=0b84c2 w4=2b48c4 w8=6ba89c
no_tokens                  fp32 w1=90eda6 w2=2a654d w3=9e137c w4=3a2d61 w8=eb144d
no_tokens                  fp64 w1=9f40d3 w2=781b2f w3=b600b0 w4=18170e w8=0b14c4
offset_down                bf16 w1=60e3c5 w2=2fa8cd w3=4d3c7f w4=9e0ed4 w8=d9edf1
offset_down                fp16 w1=faa396 w2=194fcd w3=3daa6b w4=bd62cc w8=3f1c64
offset_down                fp32 w1=2158ca w2=5e25f2 w3=e0b821 w4=c61aaf w8=9a9124
offset_down                fp64 w1=c862b8 w2=db7221 w3=2fd67b w4=2f3d06 w8=cc8004
offset_up                  bf16 w1=d6013a w2=c3c373 w3=5a3403 w4=04fde6 w8=3b42e7
offset_up                  fp16 w1=786e39 w2=520fcc w3=6a3684 w4=774eae w8=d2d108
offset_up                  fp32 w1=023fa6 w2=b4e860 w3=9a67d4 w4=499d44 w8=b4fcf0
offset_up                  fp64 w1=04a1cd w2=747df7 w3=ed29e7 w4=d52bc3 w8=9a9876
one_class_per_rank         bf16 w1=c08447 w2=f22a38 w3=1a58e1 w4=c37024 w8=957fe0
one_class_per_rank         fp16 w1=35cc17 w2=3dc638 w3=14bf74 w4=42ca32 w8=753c9f
one_class_per_rank         fp32 w1=7bc7a2 w2=a18779 w3=50ca0e w4=83940b w8=66dc7f
one_class_per_rank         fp64 w1=744697 w2=06fe35 w3=dcf4dc w4=ff6e13 w8=8d69af
one_token                  bf16 w1=5ad66b w2=9f27ed w3=665408 w4=699f33 w8=b2e9c2
one_token                  fp16 w1=946b63 w2=5c0274 w3=7cd9f7 w4=f7c4de w8=e37514
one_token                  fp32 w1=d733c0 w2=c8188d w3=7ef49c w4=cf72b7 w8=3fe0a1
one_token                  fp64 w1=b531e0 w2=43f40c w3=f9e20d w4=1b0991 w8=152e99
options_off                bf16 w1=c7d029 w2=bcd860 w3=d1668d w4=ddb5d7 w8=9bb670
options_off                fp16 w1=0359e2 w2=757e34 w3=0d1b26 w4=efaea8 w8=e3b042
options_off                fp32 w1=f20549 w2=f29b62 w3=3dc1f2 w4=22822d w8=982935
options_off                fp64 w1=3de08e w2=7deb8b w3=d2ec23 w4=a401ce w8=edaf4c
padded                     bf16 w1=78e6ba w2=955861 w3=0d3cfb w4=5e45d1 w8=db60bc
padded                     fp16 w1=6924b7 w2=c28a0e w3=636947 w4=bb3b7f w8=8c38b3
padded                     fp32 w1=094d0c w2=1160d5 w3=c8ee71 w4=c66fa7 w8=aa6342
padded                     fp64 w1=646731 w2=129adc w3=772493 w4=5e4293 w8=77f566
padded_far_down            bf16 w1=789473 w2=bb54b1 w3=622a02 w4=891df1 w8=f2d051
padded_far_down            fp16 w1=a1bebd w2=7e0c01 w3=d5033c w4=66d347 w8=a0678e
padded_far_down            fp32 w1=05c534 w2=107009 w3=4190c0 w4=f1068c w8=b38226
padded_far_down            fp64 w1=a952fa w2=65a528 w3=8f1fad w4=caa086 w8=7a3cbc
padded_shard               bf16 w2=862b54 w3=e74dae w4=1942fe w8=58f007
padded_shard               fp16 w2=6a0a34 w3=58a9ee w4=48d92a w8=70297d
padded_shard               fp32 w2=2d45e5 w3=b688a7 w4=0f176c w8=1bfa95
padded_shard               fp64 w2=71bb4e w3=fa2983 w4=0479f5 w8=1ef5fb
padded_smoothing           bf16 w1=1a65db w2=397e39 w3=846fa4 w4=d53c1e w8=17877e
padded_smoothing           fp16 w1=f8690d w2=239a05 w3=e31310 w4=4b6a15 w8=a742c7
padded_smoothing           fp32 w1=7fe954 w2=fb63dc w3=4185d4 w4=33ded4 w8=47ee1f
padded_smoothing           fp64 w1=eea8f9 w2=8b8e28 w3=9fd3aa w4=792862 w8=6c45f6
padded_softcap             bf16 w1=ceae31 w2=439617 w3=34a863 w4=0253f8 w8=350c6e
padded_softcap             fp16 w1=091e64 w2=c6b9db w3=467073 w4=8b75a7 w8=bf4e51
padded_softcap             fp32 w1=0381bc w2=954252 w3=1672de w4=8a256f w8=c40907
padded_softcap             fp64 w1=93ca20 w2=4397e4 w3=1e9b75 w4=8f7821 w8=54d708
per_token                  bf16 w1=005c83 w1of2=7c08f9 w1of3=7effcc w1of4=a6e234 w1of8=9fd29b w2=3b59ad w2of4=35f323 w2of4s=35f323 w2of8=734305 w2of8s=734305 w3=3adca6 w4=03268a w4of8=9301e9 w4of8s=9301e9 w8=8eda5e
per_token                  fp16 w1=451f86 w1of2=4da697 w1of3=c6eea3 w1of4=1338c4 w1of8=c8015b w2=70b3ab w2of4=ee5336 w2of4s=ee5336 w2of8=c4042e w2of8s=c4042e w3=4c87d8 w4=9b655d w4of8=f0204c w4of8s=f0204c w8=31decf
per_token                  fp32 w1=20c784 w1of2=9c66a3 w1of3=fffe76 w1of4=f0d14c w1of8=b29e90 w2=611f81 w2of4=a8aec6 w2of4s=a8aec6 w2of8=ab9d62 w2of8s=ab9d62 w3=53aca4 w4=46c0b2 w4of8=ea6535 w4of8s=ea6535 w8=1c8742
per_token                  fp64 w1=c8b6e1 w1of2=d6a531 w1of3=c62fd0 w1of4=04d92f w1of8=5b0c1a w2=61b938 w2of4=8876d3 w2of4s=8876d3 w2of8=ccb1d5 w2of8s=ccb1d5 w3=fa0e14 w4=e33eca w4of8=0337b0 w4of8s=0337b0 w8=af714c
reuse                      bf16 w1=c24331 w2=755753 w3=1db0a6 w4=055acc w8=beeba3
reuse                      fp16 w1=ab22b0 w2=9b42bd w3=9fcc3d w4=3465f3 w8=d59260
reuse                      fp32 w1=8c6acc w2=f35a49 w3=b347ee w4=d4110b w8=ab94af
reuse                      fp64 w1=f54129 w2=5bf332 w3=bcbd91 w4=42b062 w8=0c06f5
reuse_options              bf16 w1=29e0ae w2=b97508 w3=15a043 w4=93f52c w8=a58216
reuse_options              fp16 w1=56ed62 w2=f0e44a w3=960135 w4=bd1260 w8=cf7833
reuse_options              fp32 w1=bac76d w2=ec9c82 w3=1e6428 w4=b57099 w8=8d04db
reuse_options              fp64 w1=c40ded w2=ad455f w3=85bd68 w4=7c0113 w8=98fdea
rising                     bf16 w1=c04698 w2=3d8478 w3=5294b4 w4=0f17c7 w8=a0058f
rising                     fp16 w1=85c5ca w2=f1abad w3=afcc22 w4=07b821 w8=59c24c
rising                     fp32 w1=6c01fe w2=a6ce22 w3=2dbb82 w4=49986d w8=a40f70
rising                     fp64 w1=e42548 w2=84ea2e w3=29810d w4=e91417 w8=2c361a
row_broadcast_upstream     bf16 w1=04df0e w2=ab3263 w3=ff56a2 w4=8d620d w8=791753
row_broadcast_upstream     fp16 w1=cef484 w2=e58cd2 w3=d77bfe w4=e4358d w8=455ed2
row_broadcast_upstream     fp32 w1=c259db w2=2b7c42 w3=ab57e8 w4=c7af23 w8=750f93
row_broadcast_upstream     fp64 w1=91140f w2=01493f w3=89def3 w4=de2269 w8=d0fc42
scale_1000                 bf16 w1=4230ca w2=fcc5dc w3=d1bbe0 w4=94d4db w8=c74797
scale_1000                 fp16 w1=db75da w2=90239e w3=4fe551 w4=691cc7 w8=fc1c0e
scale_1000                 fp32 w1=455564 w2=89e5e9 w3=fb9169 w4=0c9a8d w8=57164d
scale_1000                 fp64 w1=5766b5 w2=b2ebeb w3=947bf8 w4=26fe19 w8=e6669d
scale_30                   bf16 w1=86eacc w2=d60bb4 w3=273d9e w4=24623e w8=8647ad
scale_30                   fp16 w1=05ccff w2=75343b w3=d44ed6 w4=b0860d w8=bca22c
scale_30                   fp32 w1=65be02 w2=81e4a7 w3=fc4fb2 w4=b45aa7 w8=d72d36
scale_30                   fp64 w1=04794d w2=3f5902 w3=7027b7 w4=54c52a w8=0b4f0e
scale_max                  bf16 w1=02258d w2=938f99 w3=f5da77 w4=2353d6 w8=2069d6
scale_max                  fp16 w1=b8bba6 w2=52f388 w3=fbef5e w4=0cab28 w8=17c353
scale_max                  fp32 w1=fbfaf3 w2=25a01f w3=79dbcf w4=9d7eb8 w8=0a0ddc
scale_max                  fp64 w1=e0749c w2=19d6ec w3=36dde6 w4=6b02e7 w8=90edd7
shifted                    bf16 w1=2a1ae6 w2=95ef54 w3=82fb5c w4=ac1c41 w8=8dde10
shifted                    fp16 w1=788e60 w2=e4a1ca w3=580f14 w4=70851f w8=6b412a
shifted                    fp32 w1=05abf5 w2=8985ff w3=e8428e w4=3b8f97 w8=2db00f
shifted                    fp64 w1=e6ca65 w2=9fc7f7 w3=854cec w4=bc4da3 w8=b9b071
sliced                     bf16 w1=3b1dc0 w2=b3379b w3=ecc821 w4=20510d w8=f9296c
sliced                     fp16 w1=4d5f76 w2=7d21e9 w3=357ce6 w4=a1695f w8=fdf7a0
sliced                     fp32 w1=76eb68 w2=3f0b6a w3=4c0746 w4=210f27 w8=7f5c9c
sliced                     fp64 w1=7053cf w2=38f335 w3=b110d2 w4=cf66ed w8=4b58b9
smoothing                  bf16 w1=1eaf4c w2=42ac1c w3=0f4ef9 w4=bb3ad8 w8=fbb187
smoothing                  fp16 w1=75bfd6 w2=cebdb4 w3=bcab32 w4=b21542 w8=8a2302
smoothing                  fp32 w1=59917e w2=8f3f2c w3=6fcefc w4=e46e1d w8=bdf61e
smoothing                  fp64 w1=02767b w2=b4ba65 w3=c01ab3 w4=0f698c w8=178aeb
smoothing_1000             bf16 w1=495792 w2=51a9ed w3=019a99 w4=54af74 w8=fda1df
smoothing_1000             fp16 w1=a79bad w2=610108 w3=1e288f w4=31d16c w8=ebfad4
smoothing_1000             fp32 w1=d94f5f w2=ab1bc7 w3=8e620a w4=4c8407 w8=dfc9e1
smoothing_1000             fp64 w1=f8c293 w2=0e6ad9 w3=29e3b9 w4=57b57a w8=7af57f
smoothing_heavy            bf16 w1=08ac9b w2=b445d8 w3=5e2067 w4=226970 w8=504d6c
smoothing_heavy            fp16 w1=e00f0e w2=5d65d1 w3=f1d877 w4=710fce w8=015ce0
smoothing_heavy            fp32 w1=063c39 w2=672e25 w3=19dbb8 w4=9a352c w8=03ebb4
smoothing_heavy            fp64 w1=3d19da w2=123db4 w3=4db284 w4=3e106a w8=d03758
smoothing_ignored          bf16 w1=0c6e40 w2=f37707 w3=4ec0b3 w4=414675 w8=a8ebd2
smoothing_ignored          fp16 w1=a6ce8a w2=4dab8e w3=9f268a w4=04578b w8=282439
smoothing_ignored          fp32 w1=67a120 w2=d059f4 w3=72f4ea w4=ab3d08 w8=662efe
smoothing_ignored          fp64 w1=6cb103 w2=0363aa w3=2366d9 w4=6a3d8f w8=1c773b
smoothing_underflow        bf16 w1=890d6f w2=3396f7 w3=f0a754 w4=5e67df w8=6db4bc
smoothing_underflow        fp16 w1=5d5847 w2=e8d2f4 w3=afe382 w4=ac2c7a w8=7ea5e8
smoothing_underflow        fp32 w1=8b9ee9 w2=423b44 w3=8c07da w4=4b1f6b w8=524498
smoothing_underflow        fp64 w1=d5be70 w2=f83588 w3=a6900c w4=4d7753 w8=2c8364
soft_labels                bf16 w1=e4aa7f w2=2690ff w3=ad968d w4=9450bb w8=116f1e
soft_labels                fp16 w1=cc45e9 w2=721b8e w3=5a18d2 w4=243748 w8=a074f0
soft_labels                fp32 w1=355a7c w2=5aac91 w3=b78ca3 w4=241639 w8=ec641a
soft_labels                fp64 w1=969095 w2=f6f7c9 w3=8c9af5 w4=f56d1f w8=fa3ec1
soft_labels_1000           bf16 w1=272c91 w2=0c2eb4 w3=3a400a w4=a97881 w8=3461b0
soft_labels_1000           fp16 w1=ca9787 w2=bca669 w3=516b0d w4=6baac2 w8=77e06d
soft_labels_1000           fp32 w1=e6630b w2=ecfdfa w3=2d35a6 w4=f931f1 w8=9d7e03
soft_labels_1000           fp64 w1=e5d59a w2=aaf223 w3=4397fd w4=41d0a5 w8=ee252d
soft_labels_options        bf16 w1=b66957 w2=d9f608 w3=f74dd9 w4=5da82c w8=646775
soft_labels_options        fp16 w1=23992e w2=35e7d8 w3=5a03aa w4=884e36 w8=abce8d
soft_labels_options        fp32 w1=773554 w2=4bdf76 w3=667124 w4=4fd19c w8=2b6f18
soft_labels_options        fp64 w1=cffd52 w2=17d668 w3=d7f80b w4=2acf52 w8=ee95d1
softcap                    bf16 w1=944ac0 w2=f35efc w3=af4e6d w4=28f0e8 w8=09dce8
softcap                    fp16 w1=a079e6 w2=c2dd63 w3=5a3f41 w4=a67f15 w8=cfee2b
softcap                    fp32 w1=e617d6 w2=c3bd49 w3=5d69ff w4=062f4b w8=f3dc6e
softcap                    fp64 w1=d3e4ef w2=93f269 w3=0cc28b w4=81eb5b w8=89fc01
softcap_far_down           bf16 w1=8020fc w2=25e265 w3=ef4cee w4=450248 w8=0aa43b
softcap_far_down           fp16 w1=3eb7dc w2=b6d547 w3=29699c w4=51057f w8=e81ed8
softcap_far_down           fp32 w1=9afba3 w2=60347c w3=368947 w4=a31bf4 w8=abe67a
softcap_far_down           fp64 w1=aa45c0 w2=0c6d14 w3=5eaef7 w4=a03884 w8=2af906
square                     bf16 w1=e8a3e5 w2=e09a24 w3=366331 w4=b9020e w8=6d1627
square                     fp16 w1=ea8ff3 w2=247f3b w3=a418b5 w4=15da81 w8=ba0d7c
square                     fp32 w1=f7a4ee w2=fd0586 w3=d7568d w4=d51c23 w8=b4d8a8
square                     fp64 w1=0faad3 w2=6759ae w3=41b5b6 w4=d73cef w8=7409f3
stepped                    bf16 w1=912709 w2=5d56ea w3=74ca92 w4=f0d6bf w8=a0b1f1
stepped                    fp16 w1=61676a w2=318722 w3=afd2a2 w4=a214d1 w8=e4d3af
stepped                    fp32 w1=629ca8 w2=4fe68a w3=8b9395 w4=8729b9 w8=5832dd
stepped                    fp64 w1=a3d4b1 w2=d583b8 w3=44e631 w4=645db3 w8=bbe356
stepped_targets            bf16 w1=1ca0ba w2=65b491 w3=0cd2ef w4=a8fd0b w8=045d9c
stepped_targets            fp16 w1=d3a838 w2=a9ec44 w3=ee98d1 w4=ff1ce1 w8=fdcd78
stepped_targets            fp32 w1=824c21 w2=4d603d w3=f25db4 w4=3acb68 w8=4367bc
stepped_targets            fp64 w1=e7e10f w2=98a942 w3=26f92c w4=affdf2 w8=38cfc2
sum                        bf16 w1=c1556a w2=7d64cf w3=0b71c4 w4=2271b5 w8=596850
sum                        fp16 w1=bee4a0 w2=c17899 w3=2f66c9 w4=bdc876 w8=d57a3f
sum                        fp32 w1=c84e27 w2=a13928 w3=920676 w4=0a8504 w8=c8b7e4
sum                        fp64 w1=084d48 w2=1f50d3 w3=cb41b3 w4=036e90 w8=8d913b
temperature                bf16 w1=90a224 w2=d8aaff w3=8edbf4 w4=acb999 w8=d5dc40
temperature                fp16 w1=c93197 w2=568c29 w3=0f21d8 w4=7f2bd3 w8=60411b
temperature                fp32 w1=8720bd w2=590e26 w3=e7faf5 w4=b22504 w8=ee7313
temperature                fp64 w1=459c0d w2=a30d55 w3=bf39d2 w4=c89046 w8=39a46a
temperature_hot            bf16 w1=8af5e9 w2=ed6568 w3=4a9223 w4=d442ec w8=5003d7
temperature_hot            fp16 w1=3908d3 w2=f5599f w3=6f8e3a w4=6a4deb w8=5bd371
temperature_hot            fp32 w1=224406 w2=beda09 w3=f2f1af w4=978b58 w8=fc66b8
temperature_hot            fp64 w1=4d7672 w2=e13fbd w3=551b65 w4=d8b29e w8=958dad
ties                       bf16 w1=906e3e w2=52b9c5 w3=8be27d w4=bfb8e7 w8=dd8d68
ties                       fp16 w1=3f21f5 w2=de41e8 w3=dc8a13 w4=72d2f5 w8=ab62f0
ties                       fp32 w1=32dd93 w2=929275 w3=e35cde w4=76705b w8=22eb8c
ties                       fp64 w1=dd4f73 w2=fc1200 w3=e6ac74 w4=ac6c82 w8=3b447e
tiny_upstream              bf16 w1=dec282 w2=52fd97 w3=577a36 w4=7ef501 w8=9d0cf8
tiny_upstream              fp16 w1=1fccf7 w2=2d1d75 w3=10f31e w4=880ef0 w8=fc7e18
tiny_upstream              fp32 w1=204f6d w2=230306 w3=02398f w4=21c098 w8=067432
tiny_upstream              fp64 w1=ff099b w2=c9b654 w3=c59493 w4=4a71e7 w8=254278
token_temperature          bf16 w1=bebc7b w2=44dd7b w3=07a4da w4=3445ad w8=063720
token_temperature          fp16 w1=2e9b2f w2=5dc4ad w3=4e43bf w4=c9f553 w8=7b27ba
token_temperature          fp32 w1=2e59ab w2=fd3242 w3=e032ee w4=ac2036 w8=43adea
token_temperature          fp64 w1=f48a53 w2=b1769b w3=0397db w4=d13d4b w8=0f9ab0
tokens_66000               bf16 w1=b230af w2=159495 w3=04a0bc w4=692635 w8=f17ec8
tokens_66000               fp16 w1=f3f332 w2=839df4 w3=fe64a9 w4=47af53 w8=736e08
tokens_66000               fp32 w1=81fc6d w2=d00aa0 w3=422073 w4=b1ba90 w8=1c98c9
tokens_66000               fp64 w1=52fe97 w2=417e3a w3=474cd1 w4=2860fd w8=5e3453
transposed                 bf16 w1=1b455b w2=92259d w3=026fcd w4=c3427c w8=461ed8
transposed                 fp16 w1=cfbcb3 w2=4f5594 w3=07a130 w4=2bc862 w8=b420e3
transposed                 fp32 w1=ed6ff8 w2=3cec8b w3=d72952 w4=489db1 w8=525706
transposed                 fp64 w1=f98001 w2=9c521b w3=18c655 w4=07958a w8=ca5027
transposed_targets         bf16 w1=108708 w2=7ccfa9 w3=90cf80 w4=26a14e w8=951080
transposed_targets         fp16 w1=106008 w2=d0dec6 w3=63b8d0 w4=b76d7e w8=c327c0
transposed_targets         fp32 w1=83b010 w2=645401 w3=ba1792 w4=3856bd w8=935ddf
transposed_targets         fp64 w1=1f3d32 w2=550d91 w3=d2cf8c w4=d72b6c w8=4b9030
transposed_upstream        bf16 w1=c2ddd2 w2=386f6c w3=71b4a3 w4=f3f3a2 w8=40165c
transposed_upstream        fp16 w1=9d7728 w2=05227a w3=96b97f w4=82a22a w8=bfe5e9
transposed_upstream        fp32 w1=9ea0cd w2=6deec0 w3=a7f323 w4=c6780c w8=72c6fc
transposed_upstream        fp64 w1=dd6725 w2=ecd349 w3=8b24ce w4=39b836 w8=9e77b0
unaligned                  bf16 w1=eac665 w2=c8f8d5 w3=a98d45 w4=ec9ada w8=fe1b30
unaligned                  fp16 w1=2103cb w2=e72d45 w3=fa032e w4=950975 w8=fd08fa
unaligned                  fp32 w1=3f6314 w2=49bb31 w3=25ecd3 w4=f0c2c2 w8=6ede87
unaligned                  fp64 w1=968d77 w2=eae680 w3=3ff471 w4=11e1b9 w8=684751
uneven                     bf16 w2=52c69d w3=5c49c3 w4=0026dc w8=6a8fbb
uneven                     fp16 w2=543d34 w3=fb93e3 w4=2cb02e w8=ce80a5
uneven                     fp32 w2=7aa42a w3=bcae1b w4=7ad743 w8=40273f
uneven                     fp64 w2=06e2fe w3=3197e3 w4=7e1c81 w8=547c6e
uneven_options             bf16 w2=1c6f4f w3=ac9895 w4=abd8d9 w8=9cc2c3
uneven_options             fp16 w2=652762 w3=215565 w4=f7a87d w8=bd0c04
uneven_options             fp32 w2=c6da07 w3=20a7fd w4=2d37de w8=524ac9
uneven_options             fp64 w2=952959 w3=60522c w4=914362 w8=ff67c2
unit_scale                 bf16 w1=225451 w2=0eaa29 w3=9f141d w4=0136b3 w8=c8301c
unit_scale                 fp16 w1=61ac6b w2=4d804b w3=6fd003 w4=784419 w8=6df675
unit_scale                 fp32 w1=1b640c w2=6b19a1 w3=75a45f w4=41f740 w8=aefc8b
unit_scale                 fp64 w1=b93710 w2=83e96b w3=c8233f w4=c2a41a w8=5ff2de
vocab_128256_flat          bf16 w1=982549 w2=1be924 w3=210b46 w4=4cb6c8 w8=a608d1
vocab_128256_flat          fp16 w1=b7813f w2=6c3189 w3=9aca09 w4=dc28a5 w8=133044
vocab_128256_flat          fp32 w1=92d992 w2=924fd7 w3=4f4f5f w4=c81318 w8=408e7a
vocab_128256_flat          fp64 w1=baf6cc w2=4fdb0d w3=8d2b70 w4=b5c422 w8=18966c
vocab_128256_flat_tail     bf16 w1=1d7a02 w2=69c6b3 w3=2b63c7 w4=fe4034 w8=e96558
vocab_128256_flat_tail     fp16 w1=84b7eb w2=269784 w3=85b426 w4=808cd1 w8=1f85cb
vocab_128256_flat_tail     fp32 w1=03c522 w2=bd42c3 w3=3d7ac6 w4=e5c150 w8=0c3b93
vocab_128256_flat_tail     fp64 w1=52e81a w2=415788 w3=5e91ff w4=c8e092 w8=d35c3b
vocab_151936_masked        bf16 w1=714468 w2=26c710 w3=22765c w4=1927d4 w8=6b528e
vocab_151936_masked        fp16 w1=b0b52b w2=ed9ca0 w3=c8aeaa w4=887c35 w8=353838
vocab_151936_masked        fp32 w1=729127 w2=4ad680 w3=a1656b w4=31c0a0 w8=8b0469
vocab_151936_masked        fp64 w1=e329e6 w2=8dd1f3 w3=fc1156 w4=776f56 w8=1206f8
vocab_262144               bf16 w1=37a7d7 w2=0f817a w3=579a6d w4=0b5b05 w8=f363db
vocab_262144               fp16 w1=d685a5 w2=910eb3 w3=b9ed85 w4=8a29a8 w8=f57452
vocab_262144               fp32 w1=f67122 w2=8fa56a w3=551e71 w4=bcfcf9 w8=9d1f54
vocab_262144               fp64 w1=31d8da w2=59db59 w3=c10ab4 w4=3acaa6 w8=67dfe5
vocab_32000                bf16 w1=d9c444 w2=e7362b w3=2bbc58 w4=c6e849 w8=da62b4
vocab_32000                fp16 w1=a92a54 w2=43428b w3=bbc50d w4=0f4fb7 w8=85dc45
vocab_32000                fp32 w1=297f7f w2=056b58 w3=7d4d60 w4=272af5 w8=e30e6f
vocab_32000                fp64 w1=5de0fc w2=de55c8 w3=0e0e13 w4=b569d0 w8=40dd8a
vocab_32000_smoothing      bf16 w1=6e9a9c w2=d8b77d w3=7e3eaa w4=729205 w8=fae8f2
vocab_32000_smoothing      fp16 w1=3838fa w2=dbbab0 w3=d6795d w4=79fe91 w8=7d0a37
vocab_32000_smoothing      fp32 w1=b44e62 w2=7ff8f4 w3=784b10 w4=c6f068 w8=e30fe2
vocab_32000_smoothing      fp64 w1=0c736e w2=9ddfdd w3=2a1a7d w4=c38f88 w8=0ffe16
vocab_50257                bf16 w1=920d06 w2=440149 w3=c5b308 w4=99f9dc w8=4aa52d
vocab_50257                fp16 w1=200dfc w2=c0a40c w3=45e4b0 w4=705031 w8=0a11f8
vocab_50257                fp32 w1=cafdb4 w2=c01727 w3=403498 w4=5e72b1 w8=6d44a7
vocab_50257                fp64 w1=c81d81 w2=f25442 w3=5fdcac w4=78b0eb w8=d0c0b9
vocab_50257_padded         bf16 w1=866f7e w2=77d4cd w3=1692da w4=e519e4 w8=dc0d34
vocab_50257_padded         fp16 w1=953701 w2=9f8ea8 w3=df07e4 w4=c9d94c w8=79f89c
vocab_50257_padded         fp32 w1=7eb8b2 w2=bde689 w3=65581f w4=bcee20 w8=bd3297
vocab_50257_padded         fp64 w1=96f108 w2=621ede w3=5b9977 w4=aee14a w8=51f05d
vocab_50257_uneven         bf16 w2=afd296 w3=5677d4 w4=454b39 w8=8356c8
vocab_50257_uneven         fp16 w2=da2940 w3=b76c97 w4=a7c52d w8=ac44f4
vocab_50257_uneven         fp32 w2=109603 w3=25a07f w4=b044f6 w8=0fc3ee
vocab_50257_uneven         fp64 w2=4e64a5 w3=aa038b w4=d2353b w8=ae34d5
width_1023                 bf16 w1=a60d60 w2=b1f929 w3=c589aa w4=0868ff w8=8915ca
width_1023                 fp16 w1=f96413 w2=c25694 w3=a49519 w4=c60050 w8=793bdc
width_1023                 fp32 w1=7673b7 w2=c47110 w3=266b85 w4=5c4a71 w8=8075f5
width_1023                 fp64 w1=ce2690 w2=622aa4 w3=54b1af w4=3ab14b w8=67582a
width_127                  bf16 w1=02b7b2 w2=8e9d03 w3=c4f72d w4=1ef90d w8=c15888
width_127                  fp16 w1=1aee43 w2=c7fd02 w3=3af305 w4=e015ce w8=be6e27
width_127                  fp32 w1=8fcd21 w2=25403b w3=72412d w4=31a3cc w8=b01fa5
width_127                  fp64 w1=e2f16d w2=6ee251 w3=30273c w4=7f1797 w8=567525
width_129                  bf16 w1=ea3b33 w2=efafbd w3=a9a854 w4=ab5757 w8=efccd6
width_129                  fp16 w1=e8f212 w2=903acc w3=5cca9c w4=4fbe16 w8=75bf37
width_129                  fp32 w1=1d25c2 w2=871d99 w3=bc89d6 w4=4f9e8b w8=78b8af
width_129                  fp64 w1=9434f5 w2=d938fc w3=d7a546 w4=b24042 w8=008768
width_4097                 bf16 w1=9b188e w2=fb639c w3=31ae11 w4=23a353 w8=fe52c5
width_4097                 fp16 w1=15f12a w2=ed3546 w3=434e2d w4=087eb1 w8=e1f45d
width_4097                 fp32 w1=dfac09 w2=e21a45 w3=88f9b0 w4=28730b w8=d2c6f3
width_4097                 fp64 w1=ad3a88 w2=4873ce w3=9d197c w4=bd79d8 w8=f002d3
width_64                   bf16 w1=ba459c w2=1e1175 w3=533035 w4=f2be72 w8=839fde
width_64                   fp16 w1=48b428 w2=9d15f4 w3=9c20d1 w4=8b5508 w8=ef7a4d
width_64                   fp32 w1=efc9f5 w2=f2bd0f w3=571d58 w4=8cb2d8 w8=2687e3
width_64                   fp64 w1=47fa4e w2=411b36 w3=269ad0 w4=9a5efc w8=8fb6e4
winning_targets            bf16 w1=7e6175 w2=2f38ac w3=aaec3a w4=ccfb54 w8=41d7e4
winning_targets            fp16 w1=5e8f2d w2=c3f94b w3=23daff w4=617c26 w8=59b969
winning_targets            fp32 w1=4d565c w2=c8a22e w3=6d01c2 w4=3f2011 w8=c7ff67
winning_targets            fp64 w1=14b775 w2=38d8df w3=dd5edd w4=724335 w8=9218e0
z_loss                     bf16 w1=adce45 w2=453c88 w3=08eae6 w4=adc488 w8=0ccfeb
z_loss                     fp16 w1=f96521 w2=88ecbf w3=62f674 w4=3c960c w8=6ffedb
z_loss                     fp32 w1=6ac1ca w2=050b4e w3=2d7667 w4=ee76b0 w8=313cfd
z_loss                     fp64 w1=b5a53a w2=4f319a w3=9e77a8 w4=d685af w8=b332f5
z_loss_ignored             bf16 w1=ba256d w2=e69f41 w3=ff36fb w4=5107eb w8=285c89
z_loss_ignored             fp16 w1=ff6362 w2=dbc4e3 w3=900fa5 w4=73fa1f w8=a658b8
z_loss_ignored             fp32 w1=2e3e59 w2=e57f6e w3=a0a77e w4=8da445 w8=b6f3d9
z_loss_ignored             fp64 w1=efa0b0 w2=cda85b w3=5680bf w4=a4b456 w8=0cee5e
""",
    )
