func.func @main(%in0: tensor<2x4096xf32>) -> (tensor<2xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.reduce"(%in0, %v0) ({
  ^bb0(%v2: tensor<f32>, %v3: tensor<f32>):
  %v4 = "stablehlo.add"(%v2, %v3) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v4) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x4096xf32>, tensor<f32>) -> (tensor<2xf32>)
  return %v1 : tensor<2xf32>
}
