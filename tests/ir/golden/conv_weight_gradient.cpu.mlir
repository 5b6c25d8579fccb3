func.func @main(%in0: tensor<2x4x6xf32>, %in1: tensor<2x4x8xf32>) -> (tensor<4x2x1x3xf32>) {
  %v0 = "stablehlo.custom_call"(%in1) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 3, 4, 0, 0, 3, 2, 32, 8, 1, 4, 8, 3, 2, 32, 8, 4, 4, 1>}} : (tensor<2x4x8xf32>) -> (tensor<2x1x8x4xf32>)
  %v1 = "stablehlo.custom_call"(%in0, %v0) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 0, 11, 11, 0, 1, 24, 0, 1, 2, 12, 1, 2, 6, 2, 2, 24, 6, 1, 0, 1, 2, 2, 2, 3, 4, 2, 1, 2, 2, 32, 6, 4, 0, 1, 2, 12, 1, 2, 6, 0>}} : (tensor<2x4x6xf32>, tensor<2x1x8x4xf32>) -> (tensor<4x1x3x2xf32>)
  %v2 = "stablehlo.transpose"(%v1) {permutation = array<i64: 3, 1, 2, 0>} : (tensor<4x1x3x2xf32>) -> (tensor<2x1x3x4xf32>)
  %v3 = "stablehlo.transpose"(%v2) {permutation = array<i64: 3, 0, 1, 2>} : (tensor<2x1x3x4xf32>) -> (tensor<4x2x1x3xf32>)
  return %v3 : tensor<4x2x1x3xf32>
}
