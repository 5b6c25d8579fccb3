func.func @main(%in0: tensor<2x8xf32>) -> (tensor<2x8xf32>) {
  %v0 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v1 = "stablehlo.optimization_barrier"(%v0) : (tensor<f32>) -> (tensor<f32>)
  %v2 = "stablehlo.optimization_barrier"(%in0) : (tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v3 = "stablehlo.constant"() {value = dense<0xff800000> : tensor<f32>} : () -> (tensor<f32>)
  %v4 = "stablehlo.reduce"(%v2, %v3) ({
  ^bb0(%v5: tensor<f32>, %v6: tensor<f32>):
  %v7 = "stablehlo.compare"(%v6, %v5) {comparison_direction = #stablehlo<comparison_direction GT>} : (tensor<f32>, tensor<f32>) -> (tensor<i1>)
  %v8 = "stablehlo.select"(%v7, %v6, %v5) : (tensor<i1>, tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v8) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x8xf32>, tensor<f32>) -> (tensor<2xf32>)
  %v9 = "stablehlo.reshape"(%v4) : (tensor<2xf32>) -> (tensor<2x1xf32>)
  %v10 = "stablehlo.broadcast_in_dim"(%v9) {broadcast_dimensions = array<i64: 0, 1>} : (tensor<2x1xf32>) -> (tensor<2x8xf32>)
  %v11 = "stablehlo.subtract"(%v2, %v10) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v12 = "stablehlo.exponential"(%v11) : (tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v13 = "stablehlo.constant"() {value = dense<0x0> : tensor<f32>} : () -> (tensor<f32>)
  %v14 = "stablehlo.reduce"(%v12, %v13) ({
  ^bb0(%v15: tensor<f32>, %v16: tensor<f32>):
  %v17 = "stablehlo.add"(%v15, %v16) : (tensor<f32>, tensor<f32>) -> (tensor<f32>)
  "stablehlo.return"(%v17) : (tensor<f32>) -> ()
  }) {dimensions = array<i64: 1>} : (tensor<2x8xf32>, tensor<f32>) -> (tensor<2xf32>)
  %v18 = "stablehlo.reshape"(%v14) : (tensor<2xf32>) -> (tensor<2x1xf32>)
  %v19 = "stablehlo.constant"() {value = dense<0x3f800000> : tensor<f32>} : () -> (tensor<f32>)
  %v20 = "stablehlo.broadcast_in_dim"(%v19) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x1xf32>)
  %v21 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x1xf32>)
  %v22 = "stablehlo.subtract"(%v20, %v21) : (tensor<2x1xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>)
  %v23 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x1xf32>)
  %v24 = "stablehlo.subtract"(%v18, %v23) : (tensor<2x1xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>)
  %v25 = "stablehlo.divide"(%v22, %v24) : (tensor<2x1xf32>, tensor<2x1xf32>) -> (tensor<2x1xf32>)
  %v26 = "stablehlo.broadcast_in_dim"(%v25) {broadcast_dimensions = array<i64: 0, 1>} : (tensor<2x1xf32>) -> (tensor<2x8xf32>)
  %v27 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x8xf32>)
  %v28 = "stablehlo.subtract"(%v12, %v27) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v29 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64>} : (tensor<f32>) -> (tensor<2x8xf32>)
  %v30 = "stablehlo.subtract"(%v26, %v29) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  %v31 = "stablehlo.multiply"(%v28, %v30) : (tensor<2x8xf32>, tensor<2x8xf32>) -> (tensor<2x8xf32>)
  return %v31 : tensor<2x8xf32>
}
