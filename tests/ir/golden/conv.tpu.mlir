func.func @main(%in0: tensor<1x2x8xf32>, %in1: tensor<2x2x3xf32>) -> (tensor<1x2x1x6xf32>) {
  %v0 = "stablehlo.reshape"(%in0) : (tensor<1x2x8xf32>) -> (tensor<2x8xf32>)
  %v1 = "stablehlo.reshape"(%v0) : (tensor<2x8xf32>) -> (tensor<1x2x1x8xf32>)
  %v2 = "stablehlo.reshape"(%in1) : (tensor<2x2x3xf32>) -> (tensor<2x2x1x3xf32>)
  %v3 = "stablehlo.transpose"(%v1) {permutation = array<i64: 0, 2, 3, 1>} : (tensor<1x2x1x8xf32>) -> (tensor<1x1x8x2xf32>)
  %v4 = "stablehlo.transpose"(%v2) {permutation = array<i64: 2, 3, 1, 0>} : (tensor<2x2x1x3xf32>) -> (tensor<1x3x2x2xf32>)
  %v5 = "stablehlo.convolution"(%v3, %v4) {dimension_numbers = #stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>, window_strides = array<i64: 1, 1>, lhs_dilation = array<i64: 1, 1>, rhs_dilation = array<i64: 1, 1>, feature_group_count = 1 : i64, batch_group_count = 1 : i64, padding = dense<[[0, 0], [0, 0]]> : tensor<2x2xi64>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<1x1x8x2xf32>, tensor<1x3x2x2xf32>) -> (tensor<1x1x6x2xf32>)
  %v6 = "stablehlo.transpose"(%v5) {permutation = array<i64: 0, 3, 1, 2>} : (tensor<1x1x6x2xf32>) -> (tensor<1x2x1x6xf32>)
  return %v6 : tensor<1x2x1x6xf32>
}
