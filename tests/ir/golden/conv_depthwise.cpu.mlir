func.func @main(%in0: tensor<1x2x8xf32>, %in1: tensor<2x1x2xf32>) -> (tensor<1x2x1x7xf32>) {
  %v0 = "stablehlo.reshape"(%in1) : (tensor<2x1x2xf32>) -> (tensor<2x2xf32>)
  %v1 = "stablehlo.reshape"(%v0) : (tensor<2x2xf32>) -> (tensor<2x1x1x2xf32>)
  %v2 = "stablehlo.transpose"(%v1) {permutation = array<i64: 2, 3, 1, 0>} : (tensor<2x1x1x2xf32>) -> (tensor<1x2x1x2xf32>)
  %v3 = "stablehlo.custom_call"(%in0) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 3, 4, 0, 0, 2, 8, 1, 2, 8, 2, 8, 2, 2, 1>}} : (tensor<1x2x8xf32>) -> (tensor<1x1x8x2xf32>)
  %v4 = "stablehlo.custom_call"(%v3, %v2) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 0, 11, 11, 1, 1, 14, 0, 1, 2, 1, 1, 7, 2, 1, 2, 2, 0, 1, 2, 1, 0, 1, 2, 2, 0, 1, 2, 1, 1, 7, 2, 0>}} : (tensor<1x1x8x2xf32>, tensor<1x2x1x2xf32>) -> (tensor<1x1x7x2xf32>)
  %v5 = "stablehlo.transpose"(%v4) {permutation = array<i64: 0, 3, 1, 2>} : (tensor<1x1x7x2xf32>) -> (tensor<1x2x1x7xf32>)
  return %v5 : tensor<1x2x1x7xf32>
}
