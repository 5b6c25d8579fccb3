func.func @main(%in0: tensor<2x3xbf16>, %in1: tensor<3x4xbf16>) -> (tensor<2x4xbf16>) {
  %v0 = "stablehlo.convert"(%in0) : (tensor<2x3xbf16>) -> (tensor<2x3xf32>)
  %v1 = "stablehlo.convert"(%in1) : (tensor<3x4xbf16>) -> (tensor<3x4xf32>)
  %v2 = "stablehlo.dot_general"(%v0, %v1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>} : (tensor<2x3xf32>, tensor<3x4xf32>) -> (tensor<2x4xf32>)
  %v3 = "stablehlo.convert"(%v2) : (tensor<2x4xf32>) -> (tensor<2x4xbf16>)
  return %v3 : tensor<2x4xbf16>
}
