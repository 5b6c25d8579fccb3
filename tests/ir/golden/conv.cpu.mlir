func.func @main(%in0: tensor<1x2x8xf32>, %in1: tensor<2x2x3xf32>) -> (tensor<1x2x1x6xf32>) {
  %v0 = "stablehlo.custom_call"(%in0) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 3, 4, 0, 0, 2, 8, 1, 2, 8, 2, 8, 2, 2, 1>}} : (tensor<1x2x8xf32>) -> (tensor<1x1x8x2xf32>)
  %v1 = "stablehlo.custom_call"(%v0, %in1) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 0, 11, 11, 0, 1, 12, 0, 0, 1, 6, 2, 2, 2, 1, 3, 2, 0, 0, 1, 2, 6, 1, 6, 1, 0, 0, 1, 6, 2, 0>}} : (tensor<1x1x8x2xf32>, tensor<2x2x3xf32>) -> (tensor<1x1x6x2xf32>)
  %v2 = "stablehlo.transpose"(%v1) {permutation = array<i64: 0, 3, 1, 2>} : (tensor<1x1x6x2xf32>) -> (tensor<1x2x1x6xf32>)
  return %v2 : tensor<1x2x1x6xf32>
}
