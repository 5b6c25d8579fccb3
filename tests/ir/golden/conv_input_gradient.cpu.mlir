func.func @main(%in0: tensor<1x1x4xf32>, %in1: tensor<1x1x2xf32>) -> (tensor<1x1x1x8xf32>) {
  %v0 = "stablehlo.reshape"(%in0) : (tensor<1x1x4xf32>) -> (tensor<4xf32>)
  %v1 = "stablehlo.reshape"(%v0) : (tensor<4xf32>) -> (tensor<1x1x1x4xf32>)
  %v2 = "stablehlo.reshape"(%in1) : (tensor<1x1x2xf32>) -> (tensor<2xf32>)
  %v3 = "stablehlo.reshape"(%v2) : (tensor<2xf32>) -> (tensor<1x1x1x2xf32>)
  %v4 = "stablehlo.transpose"(%v1) {permutation = array<i64: 0, 2, 3, 1>} : (tensor<1x1x1x4xf32>) -> (tensor<1x1x4x1xf32>)
  %v5 = "stablehlo.transpose"(%v3) {permutation = array<i64: 2, 3, 1, 0>} : (tensor<1x1x1x2xf32>) -> (tensor<1x2x1x1xf32>)
  %v6 = "stablehlo.reshape"(%v5) : (tensor<1x2x1x1xf32>) -> (tensor<1x1x1x2x1x1xf32>)
  %v7 = "stablehlo.transpose"(%v6) {permutation = array<i64: 0, 2, 5, 1, 3, 4>} : (tensor<1x1x1x2x1x1xf32>) -> (tensor<1x1x1x1x2x1xf32>)
  %v8 = "stablehlo.reshape"(%v7) : (tensor<1x1x1x1x2x1xf32>) -> (tensor<1x1x1x2xf32>)
  %v9 = "stablehlo.reverse"(%v8) {dimensions = array<i64: 0, 1>} : (tensor<1x1x1x2xf32>) -> (tensor<1x1x1x2xf32>)
  %v10 = "stablehlo.convolution"(%v4, %v9) {dimension_numbers = #stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>, window_strides = array<i64: 1, 1>, lhs_dilation = array<i64: 1, 1>, rhs_dilation = array<i64: 1, 1>, feature_group_count = 1 : i64, batch_group_count = 1 : i64, padding = dense<[[0, 0], [0, 0]]> : tensor<2x2xi64>, precision_config = [#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]} : (tensor<1x1x4x1xf32>, tensor<1x1x1x2xf32>) -> (tensor<1x1x4x2xf32>)
  %v11 = "stablehlo.reshape"(%v10) : (tensor<1x1x4x2xf32>) -> (tensor<1x1x4x1x2x1xf32>)
  %v12 = "stablehlo.reshape"(%v11) : (tensor<1x1x4x1x2x1xf32>) -> (tensor<1x1x8x1xf32>)
  %v13 = "stablehlo.transpose"(%v12) {permutation = array<i64: 0, 3, 1, 2>} : (tensor<1x1x8x1xf32>) -> (tensor<1x1x1x8xf32>)
  return %v13 : tensor<1x1x1x8xf32>
}
