"""Integer precisions on a program.

layers         what can be quantized
recipes        the ways to quantize a layer, and what each costs
rounding       a weight as integers
rewrite        a layer by its recipe, and a program by its mix
gauges         what an engine measures of its layers' inputs on every call
survey         the layers' inputs on real calls, and each recipe's effect on the results
prequantized   layers that the model has quantized itself
"""
