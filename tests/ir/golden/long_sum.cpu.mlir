func.func @main(%in0: tensor<2x4096xf32>) -> (tensor<2xf32>) {
  %v0 = "stablehlo.custom_call"(%in0) {call_target_name = "systole_kernel_1", api_version = 4 : i32, backend_config = {numbers = array<i64: 1, 1, 0, 0, 4096, 1, 2, 4096, 0>}} : (tensor<2x4096xf32>) -> (tensor<2xf32>)
  return %v0 : tensor<2xf32>
}
