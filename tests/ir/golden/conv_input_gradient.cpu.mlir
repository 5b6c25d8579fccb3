func.func @main(%in0: tensor<1x1x4xf32>, %in1: tensor<1x1x2xf32>) -> (tensor<1x1x1x8xf32>) {
  %v0 = "stablehlo.custom_call"(%in0, %in1) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 0, 11, 11, 0, 1, 8, 0, 0, 1, 4, 1, 0, 0, 0, 0, 0, 0, 0, 1, 4, 2, 0, 0, 0, 1, 4, 1, 0, 1, 0, 0, 0, 1, 0, 1, 4, 2, 0>}} : (tensor<1x1x4xf32>, tensor<1x1x2xf32>) -> (tensor<1x1x8x1xf32>)
  %v1 = "stablehlo.transpose"(%v0) {permutation = array<i64: 0, 3, 1, 2>} : (tensor<1x1x8x1xf32>) -> (tensor<1x1x1x8xf32>)
  return %v1 : tensor<1x1x1x8xf32>
}
