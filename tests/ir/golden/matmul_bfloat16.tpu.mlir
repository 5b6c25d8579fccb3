func.func @main(%in0: tensor<2x3xbf16>, %in1: tensor<3x4xbf16>) -> (tensor<2x4xbf16>) {
  %v0 = "stablehlo.dot_general"(%in0, %in1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>} : (tensor<2x3xbf16>, tensor<3x4xbf16>) -> (tensor<2x4xf32>)
  %v1 = "stablehlo.convert"(%v0) : (tensor<2x4xf32>) -> (tensor<2x4xbf16>)
  return %v1 : tensor<2x4xbf16>
}
