func.func @main(%in0: tensor<2x4096xf32>) -> (tensor<2xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.reshape"(%in0) : (tensor<2x4096xf32>) -> (tensor<2x16x256xf32>)
  %v2 = "stablehlo.reduce"(%v1, %v0) ({
  ^bb0(%v3: tensor<f32>, %v4: tensor<f32>):
  %v5 = "stablehlo.add"(%v3, %v4) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v5) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x16x256xf32>, tensor<f32>) -> (tensor<2x256xf32>)
  %v6 = "stablehlo.optimization_barrier"(%v2) : (tensor<2x256xf32>) -> (tensor<2x256xf32>)
  %v7 = "stablehlo.reduce"(%v6, %v0) ({
  ^bb0(%v8: tensor<f32>, %v9: tensor<f32>):
  %v10 = "stablehlo.add"(%v8, %v9) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v10) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x256xf32>, tensor<f32>) -> (tensor<2xf32>)
  return %v7 : tensor<2xf32>
}
