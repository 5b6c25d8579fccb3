func.func @main(%in0: tensor<2x3xi64>, %in1: tensor<3x4xi64>) -> (tensor<2x4xi64>) {
  %v0 = "stablehlo.dot_general"(%in0, %in1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<2x3xi64>, tensor<3x4xi64>) -> (tensor<2x4xi64>)
  return %v0 : tensor<2x4xi64>
}
