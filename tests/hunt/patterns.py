"""What OpenVINO's and ONNX Runtime's optimizers look for, written in PyTorch.

Each key has the engines' names for their passes. A row has the ranks of `x` that suit it, and
statements whose last is the new `x`. `macros` explains the words in capitals.
"""

_CENTRED = "c = x - x.mean(AXIS, True); "
_SCORES = "k = OTHER(); v = OTHER(); "
_COMPUTED = "q = x.sin(); k = OTHER().sin(); v = OTHER().cos(); "
_HALVES = "a = x[..., :D // 2]; b = x[..., D // 2:]; "
_PAIRS = "a = x[..., ::2]; b = x[..., 1::2]; "

PATTERNS = {
    "MVNFusion, LayerNormFusion": [
        ("234", _CENTRED + "c / ((c ** 2).mean(AXIS, True) + EPS).sqrt() * ALONG(-1) + ALONG(-1)"),
        ("234", _CENTRED + "c / ((c ** 2).mean(AXIS, True).sqrt() + EPS)"),
        ("234", _CENTRED + "c * ((c * c).mean(AXIS, True) + EPS) ** -0.5 * ALONG(AXIS)"),
        ("34", "c = x - x.mean((-2, -1), True); c / ((c ** 2).mean((-2, -1), True) + EPS).sqrt()"),
        ("234", "(x - x.mean(AXIS, True)) / (x.var(AXIS, keepdim=True) + EPS).sqrt()"),
        (
            "234",
            "m = x.mean(AXIS, True); r = (((x - m) ** 2).mean(AXIS, True) + EPS).rsqrt() * "
            "ALONG(-1); x * r + (ALONG(-1) - m * r)",
        ),
    ],
    "RMSFusion, SimplifiedLayerNormFusion": [
        ("234", "x / (x.pow(2).mean(AXIS, True) + EPS).sqrt() * ALONG(-1)"),
        ("234", "ALONG(-1) * (x * (x.pow(2).mean(-1, True) + EPS).rsqrt())"),
        ("234", "x * (1 / ((x * x).mean(AXIS, True) + EPS).sqrt())"),
        ("234", "x * (x.pow(2).mean(-1, True) + EPS) ** -0.5 * (1 + ALONG(-1))"),
        ("23", "x / (x.pow(2).mean(1) + EPS).sqrt() * PICK(1, ALONG(-1))"),
        ("234", "F.rms_norm(x, [D], ALONG(-1), EPS)"),
    ],
    "NormalizeL2Fusion": [
        ("234", "x / (x.pow(2).sum(AXIS, True) + EPS).sqrt()"),
        ("234", "x / x.pow(2).sum(AXIS, True).clamp(min=EPS).sqrt() * ALONG(1)"),
        ("234", "x * (x.pow(2).sum(AXIS, True) + EPS) ** -0.5"),
        ("234", "F.normalize(x, 2, AXIS, EPS)"),
    ],
    "GroupNormalizationFusion, FuseMVNAndSimpleOperation": [
        ("4", "F.instance_norm(x.reshape(N, 2, -1), eps=EPS).view(x.shape) * ALONG(1) + ALONG(1)"),
        ("34", "F.silu(F.group_norm(x, PICK(1, 2, C), W(C), W(C), EPS))"),
        ("34", "g = x.reshape(N, 2, -1); F.layer_norm(g, g.shape[2:]).view(x.shape) * ALONG(1)"),
        ("2345", "F.layer_norm(x, [D], eps=EPS) * ALONG(AXIS) + ALONG(AXIS)"),
        ("345", "F.layer_norm(x, [L, D], W(L, D), W(L, D), EPS).relu()"),
    ],
    "SkipLayerNormFusion, EmbedLayerNormFusion": [
        ("23", "F.layer_norm(x + OTHER() + ALONG(-1), [D], W(D), W(D), EPS)"),
        ("3", "h = x + PICK(OTHER(), SOME(), W(L, D)); F.layer_norm(h, [D], W(D), W(D), EPS) + h"),
        ("3", "F.layer_norm(W(9, D)[IDS(9, N, L)] + W(L, D) + W(2, D)[IDS(2, N, L)], [D]) + x"),
    ],
    "GeluFusion, FastGeluFusion, BiasGeluFusion": [
        ("1234", "x * 0.5 * (1 + (x / 1.4142135623730951).erf())"),
        ("1234", "x * (0.5 * ((x * 0.7071067811865476).erf() + 1))"),
        ("1234", "x * (1 + (x / 1.4142135623730951).erf()) * 0.5"),
        ("1234", "x * (0.5 + 0.5 * (x * 0.7071067811865476).erf())"),
        ("1234", "0.5 * x * (1 + (0.7978845608028654 * (x + 0.044715 * x ** 3)).tanh())"),
        ("1234", "0.5 * x * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh())"),
        ("1234", "x * (0.5 * (1 + ((x + x * x * x * 0.044715) * 0.7978845608).tanh()))"),
        ("1234", "F.gelu(x + ALONG(-1), approximate=PICK('none', 'tanh'))"),
    ],
    "SwishFusion, QuickGeluFusion, GLUFusion": [
        ("1234", "x * x.sigmoid()"),
        ("1234", "x * (x * PICK(1.702, ALONG(AXIS))).sigmoid()"),
        ("1234", "x / (1 + (-x).exp())"),
        ("1234", "x / ((-(x * 1.5)).exp() + 1)"),
        ("1234", "1 / (1 + (-x).exp())"),
        ("234", "a, b = x.chunk(2, AXIS); PICK(F.silu(a), F.gelu(a), a.sigmoid()) * b"),
        ("23", "(F.silu(x @ W(D, 64)) * (x @ W(D, 64))) @ W(64, D)"),
    ],
    "HSwishFusion, HSigmoidFusion": [
        ("1234", "x * (x + 3).clamp(0, 6) / 6"),
        ("1234", "x * (x + 3).relu().clamp(max=6) * 0.16666666666666666"),
        ("1234", "x * torch.minimum((x + 3).relu(), FULL(6)) / 6"),
        ("1234", "torch.minimum(torch.maximum(x + 3, FULL(0)), FULL(6)) * 0.16666666666666666"),
        ("1234", "(x + 3).clamp(0, 6) / 6"),
        ("1234", "x * F.hardsigmoid(x)"),
        ("1234", "x * (x * 0.2 + 0.5).clamp(0, 1)"),
    ],
    "SoftPlusFusion, MishFusion, SoftSign": [
        ("1234", "(x.exp() + 1).log()"),
        ("1234", "x * (x.exp() + 1).log().tanh()"),
        ("1234", "x * F.softplus(x, 1, 20).tanh()"),
        ("1234", "x / (x.abs() + 1)"),
    ],
    "PReluFusion, LeakyReluFusion": [
        ("1234", "torch.maximum(x, x * PICK(0.1, 1.5, ALONG(AXIS)))"),
        ("1234", "x.relu() - PICK(0.2, ALONG(AXIS)) * (-x).relu()"),
        ("1234", "x.relu() + -(-x).relu() * ALONG(AXIS)"),
        ("1234", "x.relu() + (x - x.abs()) * ALONG(AXIS) * 0.5"),
        ("1234", "x.clamp(min=0) + ALONG(AXIS) * x.clamp(max=0)"),
        ("1234", "torch.where(x > 0, x, x * PICK(0.1, ALONG(AXIS)))"),
        ("234", "F.prelu(x, W(PICK(1, C)))"),
        ("1234", "torch.where(x > 0, x, 1.5 * (x.exp() - 1))"),
    ],
    "ClampFusion, FuseReluClip": [
        ("1234", "torch.minimum(torch.maximum(x, FULL(-1)), FULL(2))"),
        ("1234", "torch.maximum(torch.minimum(x, FULL(0.5)), FULL(PICK(-1, 1)))"),
        ("1234", "x.relu().clamp(PICK(-1, 0.5), PICK(6, -0.5))"),
        ("1234", "x.clamp(-2, 1).clamp(PICK(-1, 1.5), 3).relu()"),
    ],
    "SoftmaxFusion, BiasSoftmaxFusion": [
        ("234", "e = (x - x.amax(AXIS, True)).exp(); e / e.sum(AXIS, True)"),
        ("234", "e = x.exp(); e / e.sum(AXIS, True)"),
        ("234", "c = x - x.amax(AXIS, True); c - c.exp().sum(AXIS, True).log()"),
        ("2345", "(x * 0.5 + SOME()).softmax(AXIS)"),
        ("234", "x.softmax(AXIS).log()"),
        ("34", "x.reshape(-1, D).softmax(-1).reshape(x.shape)"),
        ("34", "x.transpose(1, -1).log_softmax(-1).transpose(1, -1)"),
    ],
    "SDPAFusion, AttentionFusion, the MHA snippet": [
        ("34", _SCORES + "(x @ k.transpose(-1, -2) * 0.125).softmax(-1) @ v"),
        ("34", _SCORES + "(x @ k.mT / 8 + SOME(L)).softmax(-1) @ v"),
        ("234", _SCORES + "((x * 0.3) @ (k * 0.3).mT + W(L, L)).softmax(-1) @ v"),
        ("34", _SCORES + "(x @ k.mT).masked_fill(MASK(L), PICK(-inf, -1e9)).softmax(-1) @ v"),
        ("34", _SCORES + "((x @ k.mT * 0.2).softmax(-1) * SOME(L)) @ v"),
        ("34", _SCORES + "((x @ k.mT / 30).tanh() * 30).softmax(-1) @ v * SOME()"),
        ("34", _SCORES + "(x @ k.mT + torch.full([L, L], -inf).triu(1).to(x)).softmax(-1) @ v"),
        (
            "4",
            _SCORES + "p = (x.transpose(1, 2) @ k.permute(0, 2, 3, 1) * 0.25).softmax(-1); "
            "(p @ v.transpose(1, 2)).transpose(1, 2)",
        ),
        (
            "4",
            _SCORES + "p = (x @ k.mT).reshape(-1, L, L).softmax(-1); p.reshape(N, C, L, L) @ v",
        ),
        (
            "3",
            "q, k, v = (x @ W(D, 3 * D) + W(3 * D)).view(N, L, 3, 2, -1).permute(2, 0, 3, 1, 4); "
            "((q @ k.mT / 4).softmax(-1) @ v).transpose(1, 2).reshape(N, L, D)",
        ),
        ("4", _COMPUTED + "F.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()"),
        (
            "4",
            _COMPUTED + "F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), "
            "v.transpose(1, 2))",
        ),
        ("4", _SCORES + "F.scaled_dot_product_attention(x * 0.5, k, v, scale=PICK(None, 0.1))"),
        ("4", _SCORES + "F.scaled_dot_product_attention(x, k, v, is_causal=True) * SOME()"),
        ("4", _SCORES + "F.scaled_dot_product_attention(x, k, v, PICK(MASK(L), W(L, L)))"),
        (
            "4",
            "k = OTHER()[:, :1].expand(x.shape); "
            "F.scaled_dot_product_attention(x[:, :, -1:], k, k * 2)",
        ),
    ],
    "RoPEFusion": [
        ("34", _HALVES + "x * W(L, D) + torch.cat([-b, a], -1) * W(L, D)"),
        ("4", _HALVES + "x * PICK(OTHER(), SOME()) + torch.cat([b * -1.0, a], -1) * SOME()"),
        ("4", "a, b = x.chunk(2, -1); x * W(1, 1, L, D) + torch.cat([-b, a], -1) * W(1, 1, L, D)"),
        ("34", _PAIRS + "x * W(L, D) + torch.stack([-b, a], -1).flatten(-2) * W(L, D)"),
        (
            "34",
            _HALVES + "c = W(L, D // 2); n = W(L, D // 2); "
            "torch.cat([a * c - b * n, b * c + a * n], -1)",
        ),
        (
            "4",
            _PAIRS + "c = W(L, D // 2); n = W(L, D // 2); "
            "torch.stack([a * c - b * n, b * c + a * n], -1).flatten(-2)",
        ),
        (
            "4",
            "h = x.transpose(1, 2); r = h[..., :4]; t = torch.cat([-r[..., 2:], r[..., :2]], -1); "
            "torch.cat([r * W(1, 1, C, 4) + t * W(1, 1, C, 4), h[..., 4:]], -1)",
        ),
    ],
    "MatMulMultiplyFusion, MatMulScaleFusion, MatMulAddFusion, GemmActivationFusion": [
        ("2345", "x @ W(D, D) * PICK(0.5, ALONG(AXIS), SOME())"),
        ("234", "(x * 0.5) @ (OTHER().mT / 3) * 2"),
        ("234", "(x * ALONG(AXIS)) @ W(D, PICK(1, D, 64))"),
        ("234", "W(L, L) @ x * ALONG(AXIS) + ALONG(AXIS)"),
        ("2345", "F.linear(x, W(D, D), W(D)) + PICK(ALONG(AXIS), SOME(), OTHER())"),
        ("234", "F.leaky_relu(x @ W(D, D) + ALONG(AXIS), 0.1)"),
        ("2", "torch.addmm(SOME(), x, W(D, D), beta=0.5, alpha=2).tanh() + OTHER()"),
        ("3", "torch.baddbmm(SOME(L), x, OTHER().mT, beta=PICK(0, 1), alpha=0.5)"),
        ("23", "F.batch_norm(x @ W(D, D), W(C), W(C).abs() + 0.1, W(C), W(C))"),
        ("234", "x @ W(D) + 1"),
        ("34", "x @ W(1, D, D) + x @ W(D, 2) @ W(2, D) * 0.5"),
        ("23", "torch.cat([x @ W(D, 16), x @ W(D, 16) + W(16), (x @ W(D, 8)).relu()], -1)"),
        ("23", "x @ ((BYTES(D, 32).to(x.dtype) - PICK(128, BYTES(32).to(x.dtype))) * W(32))"),
        ("23", "F.linear(x, (BYTES(16, 2, D // 2).to(x.dtype) * W(16, 2, 1)).reshape(16, D))"),
        ("23", "F.linear(x, W(PICK(512, 576), D), None).relu() * 0.5"),
    ],
    "TransposeMatMul, MatmulTransposeFusion, GemmTransposeFusion, DeReshapeMatMul": [
        ("234", "x.transpose(-1, -2) @ OTHER()"),
        ("234", "(x @ OTHER().transpose(-1, -2)).transpose(-1, -2) + 1"),
        ("34", "x.transpose(0, -2) @ OTHER().movedim(0, -1)"),
        ("2", "(x.t() @ W(L, 5) + W(5)).t()"),
        ("4", "(x.reshape(-1, L, D) @ OTHER().reshape(-1, D, L)).view(N, C, L, L) + SOME(L)"),
        ("34", "(x.reshape(-1, D) @ W(D, D) + W(D)).reshape(x.shape) * ALONG(1)"),
        ("4", "torch.einsum('abcd,aecd->abe', x, OTHER())"),
        ("34", "x[:1].expand(x.shape) @ OTHER().mT"),
    ],
    "TransposeSinking, TransposeOptimizer, MoveEltwiseUpThroughDataMov": [
        ("345", "(x.transpose(1, -1) * ALONG(1).flatten()).transpose(1, -1)"),
        ("345", "x.movedim(1, -1).sum(AXIS, PICK(True, False)).transpose(0, -1)"),
        ("4", "x.permute(0, 2, 3, 1).relu().permute(0, 3, 1, 2) + OTHER()"),
        ("345", "torch.cat([x.transpose(1, 2), OTHER().transpose(1, 2)], AXIS).transpose(1, 2)"),
        ("34", "F.pad(x.transpose(1, -1), (1, 2, 0, 1), value=0.5).transpose(1, -1).exp()"),
        ("34", "x.transpose(0, -1).unsqueeze(1).tanh().transpose(0, 2).squeeze(2)"),
        ("34", "x.transpose(1, 2)[:, 1:, ::2].transpose(1, 2) * 2"),
        ("34", "x.transpose(1, 2).cumsum(AXIS).flip(AXIS).transpose(1, 2) + 1"),
        ("34", "x.transpose(1, 2).repeat_interleave(2, AXIS).transpose(1, 2) - 1"),
        ("34", "x.transpose(0, 1).argmax(AXIS, True).transpose(0, 1).to(x.dtype)"),
        ("234", "F.pad(x, (1, 1)).sigmoid().reshape(N, -1) + 1"),
    ],
    "ShuffleChannelsFusion, DepthToSpaceFusion, SpaceToBatchFusion, ReshapeSequenceFusion": [
        ("4", "x.reshape(N, 2, C // 2, L, D).transpose(1, 2).reshape(N, C, L, D) + 1"),
        (
            "4",
            "x.reshape(N, 2, 2, -1, L, D).permute(0, 3, 4, 1, 5, 2).reshape(N, -1, L * 2, D * 2)",
        ),
        (
            "4",
            "x.reshape(N, -1, 2, 2, L, D).permute(0, 1, 4, 2, 5, 3).reshape(N, -1, L * 2, D * 2)",
        ),
        ("4", "x.reshape(N, C, L // 2, 2, -1, 2).permute(0, 3, 5, 1, 2, 4).flatten(1, 3) * 2"),
        ("4", "F.pixel_unshuffle(F.pixel_shuffle(x, 2).relu(), 2)"),
        ("4", "F.pixel_unshuffle(F.pad(x.transpose(0, 1), (1, 1, 0, 2)), 2).transpose(0, 1) + 1"),
        ("4", "F.pixel_shuffle(x.transpose(0, 1), 2)[:, :, 1:-1].transpose(0, 1) + 1"),
        ("234", "x.reshape(-1, 2).reshape(D, -1).unsqueeze(1).transpose(0, 1).squeeze(0) + 1"),
        ("234", "x.flatten().relu().reshape(x.shape[::-1]) * 2"),
    ],
    "ReduceMerge, ReduceReshapeFusion, PullThroughReduce, ConvertReduceToPooling": [
        ("345", "x.mean(AXIS, True).mean(-1, True)"),
        ("345", "x.sum(1).sum(PICK(0, 1, -1))"),
        ("345", "x.amax(AXIS).amin(-1, True)"),
        ("345", "x.norm(2, -1).norm(PICK(1, 2), -1)"),
        ("234", "x.sum(AXIS).unsqueeze(PICK(AXIS, 0, -1)) + 1"),
        ("34", "x.mean(1).reshape(N, 1, -1) * 2"),
        ("234", "x.unsqueeze(1).mean(AXIS, PICK(True, False)) * 2"),
        ("45", "x.mean((2, 3), True).sigmoid() * x"),
        ("2345", "x.sum(AXIS, True) / PICK(7, ALONG(1), ALONG(-1)) + ALONG(1)"),
        ("234", "torch.stack([x, OTHER()], AXIS).amax(AXIS)"),
        ("234", "torch.cat([x.amin(-1, True), OTHER()], -1).amin(-1)"),
        ("234", "x.tanh().prod(AXIS, True) + x.abs().sum(AXIS, True)"),
        ("234", "x.topk(2, -1).values * x.max(-1, True).values"),
    ],
    "ConcatFusion, SplitSqueezeConcatFusion, GatherSliceToSplitFusion, StridedSliceOptimization": [
        ("234", "torch.cat([torch.cat([x, OTHER()], AXIS), x], AXIS)"),
        ("234", "torch.cat([x, x, x], AXIS) + 1"),
        ("234", "a, b = x.chunk(2, AXIS); torch.cat([PICK(a, b), b], AXIS) + 1"),
        ("234", "a, b = x.chunk(2, AXIS); torch.stack([a, b], 1) + 1"),
        ("234", "a, b = x.chunk(2, AXIS); torch.cat([a, a, b, b], AXIS)"),
        ("234", "torch.stack([x[:, 0], x[:, 1], x[:, -1]], AXIS) * 2"),
        ("234", "x[..., :1] * x[..., 1:2] + x[..., 2:].sum(-1, True)"),
        ("234", "x[:, 1:][:, ::2][..., :-1] + 1"),
        ("234", "torch.cat([x, OTHER()], -1)[..., PICK(1, D):PICK(-1, 2 * D)] + 1"),
        ("234", "x.index_select(-1, torch.arange(0, D, PICK(1, 2))) + 1"),
        ("234", "x[:, ORDER(C)][..., ORDER(D)] * ALONG(1)"),
        ("234", "x.unsqueeze(1).select(1, 0).unsqueeze(-1)[..., 0] + x.roll(1, AXIS)"),
        ("234", "x.gather(-1, IDS(D, *SHAPE)) + x.flip(AXIS).flip(-1)"),
        ("234", "x.slice_scatter(OTHER()[:, 1::2], 1, 1, None, 2) * 2"),
        ("23", "x.index_add(-1, IDS(D, D), OTHER()) + 1"),
        ("234", "x.scatter(-1, ORDER(D).expand(x.shape), OTHER())"),
    ],
    "NearestNeighborUpsamplingFusion, InterpolateSequenceFusion, ConvertBroadcastToTiles": [
        ("4", "x[:, :, :, None, :, None].expand(N, C, L, 2, D, 2).reshape(N, C, 2 * L, 2 * D) + 1"),
        ("4", "(x.reshape(N, C, 1, L, 1, D) * ONES(1, 1, 2, 1, 2, 1)).reshape(N, 2 * C, 2 * L, D)"),
        (
            "4",
            "h = F.interpolate(x, scale_factor=(2, 1), mode=PICK('nearest', 'bilinear')); "
            "F.interpolate(h, scale_factor=(1, 1.5)) * ALONG(1)",
        ),
        ("4", "F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1).relu()"),
        ("234", "x[:, :1].expand(x.shape) * PICK(2, SOME()) + SOME()"),
        ("234", "x.mean(AXIS, True).expand(2, *x.shape) - ALONG(-1)"),
        ("23", "x.repeat(2, 1, 2).repeat(1, 2, 1) * 2"),
    ],
    "ConvolutionMultiplyFusion, ConvAddFusion, ConvActivationFusion, NchwcTransformer": [
        ("4", "F.conv2d(x * ALONG(AXIS), W(C, C, 3, 3), None, 1, 1) * ALONG(1) + ALONG(1)"),
        ("4", "F.conv2d(x * 0.5 + ALONG(1), W(C, 1, 3, 3), W(C), 1, 1, 1, C) * SOME()"),
        ("4", "(F.conv2d(x, W(C, C, 1, 1), W(C)) + PICK(x, OTHER(), SOME())).clamp(0, 6)"),
        ("4", "F.conv2d(F.conv2d(x, W(C, C, 1, 1)).relu(), W(C, 1, 3, 3), W(C), 2, 1, 1, C)"),
        ("4", "F.conv_transpose2d(x * ALONG(1), W(C, C, 1, 1), W(C)) * ALONG(AXIS)"),
        ("4", "F.max_pool2d(F.conv2d(x, W(C, C, 1, 1)), 2) * ALONG(1) + 1"),
        ("4", "F.conv2d(x.flip(1) - ALONG(1), W(8, C, 1, 1)).mean((2, 3))"),
        (
            "4",
            "a, b = x.chunk(2, 1); "
            "torch.cat([F.conv2d(a, W(4, C // 2, 1, 1)), F.conv2d(b, W(4, C // 2, 1, 1))], 1)",
        ),
        ("3", "F.conv1d(x.transpose(1, 2), W(D, D, 3), W(D), 1, 1).transpose(1, 2) + x"),
        ("3", "F.conv1d(F.pad(F.conv1d(x, W(C, C, 1)), (1, 0)), W(C, C, 1), None, 2)"),
        ("3", "F.silu(F.conv1d(x, W(C, 1, 4), W(C), 1, 3, 1, C)[..., :D])"),
        ("4", "F.conv2d(x, W(C, C, 1, 1)).softmax(1) * F.conv2d(x, W(1, C, 1, 1))"),
    ],
    "LinOpSequenceFusion, ConstantsReduce, NopElimination, DivMulFusion, ConvertToPowerStatic": [
        ("1234", "x + PICK(0.5, SOME()) + PICK(2, SOME())"),
        ("1234", "x * PICK(0.5, SOME()) * PICK(3, SOME())"),
        ("1234", "(x + PICK(0.5, SOME())) * PICK(3, SOME()) + 1"),
        ("1234", "2 - (3 - x * -1) / 7"),
        ("1234", "1 / x * OTHER()"),
        ("1234", "x * OTHER() ** -1 + OTHER() * -1"),
        ("1234", "x / (OTHER() / 3) / ALONG(-1)"),
        ("1234", "(x * 1 + 0) / 1 - 0"),
        ("1234", "x * FULL(1) + FULL(0)"),
        ("1234", "(x ** 2) ** PICK(0.5, 1.5, -0.5, 2)"),
        ("1234", "(x.abs() * 2 + 1) ** PICK(0.5, -1, 3, 1, 0) * 3"),
        ("1234", "x.abs().sqrt() ** 2 - (-x).neg().abs().abs()"),
        ("1234", "x.exp().log() + x.abs().log().exp()"),
        ("1234", "x * 0 + (x - x) + x / x"),
        ("234", "torch.addcmul(SOME(), x, OTHER()) * ALONG(1) + ALONG(1)"),
        ("1234", "torch.sub(x, OTHER(), alpha=2).sin() ** 2 * ALONG(-1) + x"),
    ],
    "SelectWithOneValueCondition, NotWhereFusion, EliminateConvert, CastElimination": [
        ("1234", "torch.where(~(x > 0), SOME(), OTHER())"),
        ("1234", "torch.where(FULL(PICK(1, -1)) > 0, x, SOME()) + 1"),
        ("1234", "torch.where(MASK(D), 1.0, x) * (x >= 1)"),
        ("1234", "torch.where((x > 0) & ~(OTHER() <= 1) | (x == 2), x, -x)"),
        ("1234", "x.masked_fill(MASK(D).expand(x.shape), -inf).amax(-1, True).exp()"),
        ("1234", "x.clamp(-99, 99).to(PICK(torch.int32, torch.int8, torch.int64)).to(x.dtype) * 2"),
        ("1234", "x.bool().to(x.dtype) + (x > 0).int().to(x.dtype) * SOME()"),
        ("234", "x.clamp(0, 255).to(torch.uint8).transpose(0, -1).to(x.dtype) / 255"),
        ("234", "(1 - (x > 0).to(x.dtype)) * -10000.0 + OTHER()"),
        ("234", "(x > 0).sum(AXIS, True) / 3 * x + (x > 1).any(-1, True)"),
        ("1234", "((x / 0.25).round().clamp(-128, 127) - 3) * 0.25"),
        ("1234", "(x.clamp(-99, 99).long() // 3 % 4).to(x.dtype) + x.floor()"),
    ],
    "LSTMCellFusion, GRUCellFusion": [
        (
            "2",
            "i, f, g, o = (torch.cat([x, OTHER()], 1) @ W(2 * D, 4 * D) + W(4 * D)).chunk(4, 1); "
            "c = (f + 1).sigmoid() * OTHER() + i.sigmoid() * g.tanh(); o.sigmoid() * c.tanh()",
        ),
        (
            "2",
            "h = OTHER(); r, z = (torch.cat([x, h], 1) @ W(2 * D, 2 * D)).sigmoid().chunk(2, 1); "
            "n = (torch.cat([x, r * h], 1) @ W(2 * D, D) + W(D)).tanh(); (1 - z) * n + z * h",
        ),
    ],
}

#: An engine also fuses a pattern with the step before it and the step after it.
BEFORE = (
    *("x @ W(D, D)", "F.linear(x, W(D, D), W(D))", "x + OTHER()", "x * SOME()", "x.relu()"),
    *("F.conv2d(x, W(C, C, 1, 1), W(C))", "F.conv1d(x, W(C, C, 3), None, 1, 1)", "x + ALONG(-1)"),
    *("x.transpose(-1, -2)", "x.transpose(1, -1)", "F.max_pool2d(x, 3, 1, 1)", "x * -0.5"),
)
AFTER = (
    *BEFORE,
    *("x * ALONG(1) + ALONG(1)", "x / ALONG(AXIS)", "x.mean(AXIS)", "x.sigmoid()", "F.gelu(x)"),
    *("x.softmax(AXIS)", "x.flatten(1) + 1", "x.clamp(-1, 1)", "SOME() - x", "x.amax(AXIS)"),
)
