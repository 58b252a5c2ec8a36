"""Which of ONNX Runtime's optimizers may run.

It can only be told which to leave out, so both lists are here. A test reads the engine's log, and
fails when a release runs an optimizer that is on neither.
"""

#: These match no arithmetic. They evaluate constants, choose layouts, let a product or a
#: convolution take in its bias, its activation or a transposed operand, or cannot be turned off.
ALLOWED = """
    CommonSubexpressionElimination ConstantFolding ConstantSharing
    MatMulAddFusion MatmulTransposeFusion GemmActivationFusion BiasGeluFusion
    ConvActivationFusion ConvAddActivationFusion NchwcTransformer
    EnsureUniqueDQForNodeUnit RemoveDuplicateCastTransformer CastFloat16Transformer
    MemcpyTransformer
""".split()  # noqa: SIM905

#: The first two hold all of its small rewrite rules.
DISABLED = """
    Level1_RuleBasedTransformer Level2_RuleBasedTransformer
    AttentionFusion BiasDropoutFusion BiasSkipLayerNormFusion BiasSoftmaxFusion EmbedLayerNormFusion
    FastGeluFusion GeluFusion GeluFusionL1 GeluFusionL2 GroupQueryAttentionFusion
    GroupQueryAttentionPreNormFusion LayerNormFusion LayerNormFusionL1 LayerNormFusionL2
    MatMulActivationFusion MatMulScaleFusion QuickGeluFusion SimplifiedLayerNormFusion
    SkipLayerNormFusion SwiGluFusion
    FreeDimensionOverrideTransformer GatherSliceToSplitFusion GatherToSliceFusion NhwcTransformer
    ReshapeFusion SliceConcatToSpaceToDepthFusion TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider
    Avx2WeightS8ToU8Transformer DoubleQDQPairsRemover DynamicQuantizeMatMulFusion
    FuseFp16InitializerToFp32NodeTransformer MatMulIntegerToFloatFusion MatMulNBitsFusion
    QDQFinalCleanupTransformer QDQPropagationTransformer QDQS8ToU8Transformer
    QDQSelectorActionTransformer WeightBiasQuantization WhereDummyDq
""".split()  # noqa: SIM905
