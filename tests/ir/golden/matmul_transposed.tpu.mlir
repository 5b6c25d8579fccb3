func.func @main(%in0: tensor<64x32xf32>, %in1: tensor<64x4xf32>) -> (tensor<32x4xf32>) {
  %v0 = "stablehlo.transpose"(%in0) {permutation = array<i64: 1, 0>} : (tensor<64x32xf32>) -> (tensor<32x64xf32>)
  %v1 = "stablehlo.dot_general"(%v0, %in1) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<32x64xf32>, tensor<64x4xf32>) -> (tensor<32x4xf32>)
  return %v1 : tensor<32x4xf32>
}
