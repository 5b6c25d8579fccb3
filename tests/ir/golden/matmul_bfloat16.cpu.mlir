func.func @main(%in0: tensor<2x3xbf16>, %in1: tensor<3x4xbf16>) -> (tensor<2x4xbf16>) {
  %v0 = "stablehlo.optimization_barrier"(%in0) : (tensor<2x3xbf16>) -> (tensor<2x3xbf16>)
  %v1 = "stablehlo.dot_general"(%v0, %in1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>} : (tensor<2x3xbf16>, tensor<3x4xbf16>) -> (tensor<2x4xf32>)
  %v2 = "stablehlo.convert"(%v1) : (tensor<2x4xf32>) -> (tensor<2x4xbf16>)
  return %v2 : tensor<2x4xbf16>
}
