func.func @main(%in0: tensor<32x16x3x3xf32>, %in1: tensor<32x16x3x3xf32>, %in2: tensor<32x16x3x3xf32>, %in3: tensor<1xi32>) -> (tensor<32x16x3x3xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.optimization_barrier"(%v0) : (tensor<f32>) -> (tensor<f32>)
  %v2 = "stablehlo.reshape"(%in3) : (tensor<1xi32>) -> (tensor<i32>)
  %v3 = "stablehlo.bitcast_convert"(%v2) : (tensor<i32>) -> (tensor<f32>)
  %v4 = "stablehlo.broadcast_in_dim"(%v3) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<32x16x3x3xf32>)
  %v5 = "stablehlo.multiply"(%v4, %in1) : (tensor<32x16x3x3xf32>, tensor<32x16x3x3xf32>) -> (tensor<32x16x3x3xf32>)
  %v6 = "stablehlo.divide"(%v5, %in2) : (tensor<32x16x3x3xf32>, tensor<32x16x3x3xf32>) -> (tensor<32x16x3x3xf32>)
  %v7 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<32x16x3x3xf32>)
  %v8 = "stablehlo.subtract"(%v6, %v7) : (tensor<32x16x3x3xf32>, tensor<32x16x3x3xf32>) -> (tensor<32x16x3x3xf32>)
  %v9 = "stablehlo.add"(%in0, %v8) : (tensor<32x16x3x3xf32>, tensor<32x16x3x3xf32>) -> (tensor<32x16x3x3xf32>)
  %v10 = "stablehlo.reshape"(%v9) : (tensor<32x16x3x3xf32>) -> (tensor<4608xf32>)
  %v11 = "stablehlo.optimization_barrier"(%v10) : (tensor<4608xf32>) -> (tensor<4608xf32>)
  %v12 = "stablehlo.reshape"(%v11) : (tensor<4608xf32>) -> (tensor<32x16x3x3xf32>)
  return %v12 : tensor<32x16x3x3xf32>
}
