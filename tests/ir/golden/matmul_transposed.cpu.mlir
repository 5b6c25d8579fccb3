func.func @main(%in0: tensor<64x32xf32>, %in1: tensor<64x4xf32>) -> (tensor<32x4xf32>) {
  %v0 = "stablehlo.transpose"(%in0) {permutation = array<i64: 1, 0>} : (tensor<64x32xf32>) -> (tensor<32x64xf32>)
  %v1 = "stablehlo.dot_general"(%in1, %v0) {dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [], rhs_batching_dimensions = [], lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [1]>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<64x4xf32>, tensor<32x64xf32>) -> (tensor<4x32xf32>)
  %v2 = "stablehlo.optimization_barrier"(%v1) : (tensor<4x32xf32>) -> (tensor<4x32xf32>)
  %v3 = "stablehlo.transpose"(%v2) {permutation = array<i64: 1, 0>} : (tensor<4x32xf32>) -> (tensor<32x4xf32>)
  return %v3 : tensor<32x4xf32>
}
