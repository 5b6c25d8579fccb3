func.func @main(%in0: tensor<1xi32>) -> (tensor<4xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.optimization_barrier"(%v0) : (tensor<f32>) -> (tensor<f32>)
  %v2 = "stablehlo.reshape"(%in0) : (tensor<1xi32>) -> (tensor<i32>)
  %v3 = "stablehlo.bitcast_convert"(%v2) : (tensor<i32>) -> (tensor<f32>)
  %v4 = "stablehlo.iota"() {iota_dimension = 0 : i64} : () -> (tensor<4xi32>)
  %v5 = "stablehlo.convert"(%v4) : (tensor<4xi32>) -> (tensor<4xf32>)
  %v6 = "stablehlo.broadcast_in_dim"(%v3) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<4xf32>)
  %v7 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<4xf32>)
  %v8 = "stablehlo.subtract"(%v5, %v7) : (tensor<4xf32>, tensor<4xf32>) -> (tensor<4xf32>)
  %v9 = "stablehlo.add"(%v6, %v8) : (tensor<4xf32>, tensor<4xf32>) -> (tensor<4xf32>)
  return %v9 : tensor<4xf32>
}
