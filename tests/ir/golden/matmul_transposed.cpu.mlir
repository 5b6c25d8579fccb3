func.func @main(%in0: tensor<64x32xf32>, %in1: tensor<64x4xf32>) -> (tensor<32x4xf32>) {
  %v0 = "stablehlo.custom_call"(%in1, %in0) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 0, 11, 11, 0, 1, 128, 0, 0, 1, 4, 1, 1, 64, 4, 0, 0, 1, 32, 1, 1, 64, 32, 0, 0, 1, 4, 32, 0>}} : (tensor<64x4xf32>, tensor<64x32xf32>) -> (tensor<4x32xf32>)
  %v1 = "stablehlo.transpose"(%v0) {permutation = array<i64: 1, 0>} : (tensor<4x32xf32>) -> (tensor<32x4xf32>)
  return %v1 : tensor<32x4xf32>
}
