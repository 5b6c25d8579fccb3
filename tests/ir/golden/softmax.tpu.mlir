func.func @main(%in0: tensor<2x8xf32>) -> (tensor<2x8xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.optimization_barrier"(%v0) : (tensor<f32>) -> (tensor<f32>)
  %v2 = "stablehlo.constant"() {value = dense<0xff800000> : tensor<f32>} : () -> (tensor<f32>)
  %v3 = "stablehlo.reduce"(%in0, %v2) ({
  ^bb0(%v4: tensor<f32>, %v5: tensor<f32>):
  %v6 = "stablehlo.maximum"(%v4, %v5) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v6) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x8xf32>, tensor<f32>) -> (tensor<2xf32>)
  %v7 = "stablehlo.reshape"(%v3) : (tensor<2xf32>) -> (tensor<2x1xf32>)
  %v8 = "stablehlo.broadcast_in_dim"(%v7) {broadcast_dimensions = array<i64: 0, 1>} : (tensor<2x1xf32>) -> (tensor<2x8xf32>)
  %v9 = "stablehlo.subtract"(%in0, %v8) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v10 = "stablehlo.exponential"(%v9) : (tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v11 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v12 = "stablehlo.reduce"(%v10, %v11) ({
  ^bb0(%v13: tensor<f32>, %v14: tensor<f32>):
  %v15 = "stablehlo.add"(%v13, %v14) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v15) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x8xf32>, tensor<f32>) -> (tensor<2xf32>)
  %v16 = "stablehlo.reshape"(%v12) : (tensor<2xf32>) -> (tensor<2x1xf32>)
  %v17 = "stablehlo.constant"() {value = dense<0x3f800000> : tensor<f32>} : () -> (tensor<f32>)
  %v18 = "stablehlo.broadcast_in_dim"(%v17) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x1xf32>)
  %v19 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x1xf32>)
  %v20 = "stablehlo.subtract"(%v18, %v19) : (tensor<2x1xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>)
  %v21 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x1xf32>)
  %v22 = "stablehlo.subtract"(%v16, %v21) : (tensor<2x1xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>)
  %v23 = "stablehlo.divide"(%v20, %v22) : (tensor<2x1xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>)
  %v24 = "stablehlo.broadcast_in_dim"(%v23) {broadcast_dimensions = array<i64: 0, 1>} : (tensor<2x1xf32>) -> (tensor<2x8xf32>)
  %v25 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x8xf32>)
  %v26 = "stablehlo.subtract"(%v10, %v25) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v27 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x8xf32>)
  %v28 = "stablehlo.subtract"(%v24, %v27) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v29 = "stablehlo.multiply"(%v26, %v28) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  return %v29 : tensor<2x8xf32>
}
